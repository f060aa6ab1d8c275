//! The caller's tensors as the engine's views.

use std::ffi::c_void;

use ferro_ep::{Backend, Buffer, DType, View, ViewMut};

use crate::pointers::{Growing, if_set, read};
use crate::status::{Result, invalid, unknown};

/// The type of a tensor's elements.
pub type ferro_ep_dtype = u32;

/// bfloat16.
pub const FERRO_EP_BF16: ferro_ep_dtype = 1;
/// IEEE half precision.
pub const FERRO_EP_F16: ferro_ep_dtype = 2;
/// `float`.
pub const FERRO_EP_F32: ferro_ep_dtype = 3;
/// Any byte, such as an FP8 value or two of FP4.
pub const FERRO_EP_U8: ferro_ep_dtype = 4;
/// `int32_t`.
pub const FERRO_EP_I32: ferro_ep_dtype = 5;
/// `int64_t`.
pub const FERRO_EP_I64: ferro_ep_dtype = 6;

const DTYPES: [(ferro_ep_dtype, DType); 6] = [
    (FERRO_EP_BF16, DType::Bf16),
    (FERRO_EP_F16, DType::F16),
    (FERRO_EP_F32, DType::F32),
    (FERRO_EP_U8, DType::U8),
    (FERRO_EP_I32, DType::I32),
    (FERRO_EP_I64, DType::I64),
];

/// A matrix in any memory of the buffer's backend. `ferro_ep_matrix` fills one in.
///
/// Rows that travel are contiguous, start on 16 bytes, and are a multiple of 16 bytes long.
#[repr(C)]
pub struct ferro_ep_tensor {
    /// `sizeof` this structure.
    pub size: usize,
    /// The first element.
    pub data: *mut c_void,
    /// The type of the elements.
    pub dtype: ferro_ep_dtype,
    /// It lies in host memory even if the buffer is on a GPU. Only `ferro_ep_copy` takes that.
    pub on_host: bool,
    /// The number of rows.
    pub rows: usize,
    /// The elements of a row.
    pub columns: usize,
    /// In elements. By default `columns`.
    pub row_stride: usize,
    /// In elements. By default 1.
    pub column_stride: usize,
}

// SAFETY: see its fields.
unsafe impl Growing for ferro_ep_tensor {}

pub(crate) fn dtype_code(dtype: DType) -> ferro_ep_dtype {
    DTYPES.iter().find(|known| known.1 == dtype).map_or(0, |known| known.0)
}

/// Reads the tensors of one call.
#[derive(Clone, Copy)]
pub(crate) struct Tensors(Backend);

impl Tensors {
    /// # Safety
    /// Every tensor that it is given must keep to the header's contract.
    pub(crate) unsafe fn of(buffer: &Buffer) -> Self {
        Self(buffer.backend())
    }

    pub(crate) fn input(self, name: &str, given: *const ferro_ep_tensor) -> Result<View<'static>> {
        // SAFETY: by the contract of `of`.
        let tensor = unsafe { read(name, given) }?;
        let dtype = DTYPES.iter().find(|known| known.0 == tensor.dtype);
        let dtype = dtype.ok_or_else(|| unknown(&format!("the dtype of {name}"), tensor.dtype))?.1;
        let shape = [tensor.rows, tensor.columns];
        let strides = [if_set(tensor.row_stride).unwrap_or(shape[1]), tensor.column_stride.max(1)];
        if tensor.data.is_null() && !shape.contains(&0) {
            return Err(invalid(format!("the data of {name} is null"), "point it to the elements"));
        }
        let backend = if tensor.on_host { Backend::Host } else { self.0 };
        // SAFETY: likewise.
        Ok(unsafe { View::from_raw(tensor.data as u64, dtype, shape, strides, backend) })
    }

    pub(crate) fn optional(
        self,
        name: &str,
        given: *const ferro_ep_tensor,
    ) -> Result<Option<View<'static>>> {
        (!given.is_null()).then(|| self.input(name, given)).transpose()
    }

    pub(crate) fn output(
        self,
        name: &str,
        given: *const ferro_ep_tensor,
    ) -> Result<ViewMut<'static>> {
        // SAFETY: by the contract of `of`.
        self.input(name, given).map(|view| unsafe { ViewMut::from_view(view) })
    }
}
