//! Borrowed two-dimensional tensors.
//!
//! A [`View`] may be read and a [`ViewMut`] written for as long as its borrow lasts. On a GPU
//! that means in the order of the buffer's stream, so memory must also be freed in that order.
//! [`Tensor`](crate::Tensor) and cudarc's slices are; raw pointers leave it to the caller.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;

use cudarc::driver::CudaSlice;
use half::{bf16, f16};

use crate::api::config::Backend;
use crate::api::tracking::{Argument, TrackedSlice};
use crate::error::{Error, Result};
use crate::kernel_args::Scalar;
use crate::sys::cuda::RawStream;

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DType {
    /// Brain float.
    Bf16,
    /// IEEE half precision.
    F16,
    /// IEEE single precision.
    F32,
    /// Bytes: FP8, packed FP4, or anything else that is only moved.
    U8,
    /// Expert ids, counts, or four packed UE8M0 scales.
    I32,
    /// Expert ids.
    I64,
}

impl DType {
    pub(crate) const FLOATS: [Self; 3] = [Self::Bf16, Self::F16, Self::F32];
    pub(crate) const ALL: [Self; 6] =
        [Self::Bf16, Self::F16, Self::F32, Self::U8, Self::I32, Self::I64];

    /// `None` for a type that is never summed or quantized.
    pub(crate) fn scalar(self) -> Option<Scalar> {
        match self {
            Self::Bf16 => Some(Scalar::Bf16),
            Self::F16 => Some(Scalar::F16),
            Self::F32 => Some(Scalar::F32),
            Self::U8 | Self::I32 | Self::I64 => None,
        }
    }

    /// Bytes in one element.
    pub const fn size(self) -> usize {
        match self {
            Self::U8 => 1,
            Self::Bf16 | Self::F16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::I64 => 8,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// A Rust type with a [`DType`].
pub trait Element: Copy + sealed::Sealed {
    /// That type.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed: bytemuck::Pod {}
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}
elements!(bf16 => Bf16, f16 => F16, f32 => F32, u8 => U8, i32 => I32, i64 => I64);

/// A tensor that a call reads.
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    pub(crate) address: u64,
    pub(crate) dtype: DType,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    /// In elements.
    pub(crate) strides: [usize; 2],
    pub(crate) backend: Backend,
    pub(crate) owner: Owner,
    pub(super) tracked: Option<TrackedSlice>,
    borrow: PhantomData<&'a [u8]>,
}

/// What orders the release of a view's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Owner {
    Caller,
    Stream(RawStream),
    Buffer(u64),
}

impl<'a> View<'a> {
    /// Host memory as rows of `columns` elements.
    pub fn from_slice<T: Element>(elements: &'a [T], columns: usize) -> Result<Self> {
        let shape = shape_of(elements.len(), columns)?;
        Ok(Self::new(elements.as_ptr() as u64, T::DTYPE, shape, Backend::Host, Owner::Caller))
    }

    /// GPU memory as rows of `columns` elements. The slice's stream must be the buffer's: see
    /// [`Buffer::set_stream`](crate::Buffer::set_stream). cudarc's event tracking sees the calls, and
    /// so orders other streams that use the slice.
    pub fn from_cuda<T: Element>(elements: &'a CudaSlice<T>, columns: usize) -> Result<Self> {
        let (view, (address, tracked)) =
            (Self::like(elements, columns)?, TrackedSlice::read(elements));
        Ok(Self { address, tracked: Some(tracked), ..view })
    }

    /// A view of the slice's shape and stream, which still lacks its address.
    fn like<T: Element>(elements: &CudaSlice<T>, columns: usize) -> Result<Self> {
        let owner = Owner::Stream(elements.stream().as_ref().into());
        Ok(Self::new(0, T::DTYPE, shape_of(elements.len(), columns)?, Backend::Cuda, owner))
    }

    /// Any memory. `strides` are in elements.
    ///
    /// # Safety
    /// Every element must lie in memory that `backend` can read, and stay valid and unchanged
    /// until the calls that were given the view have finished on their stream. Only the producer of
    /// [`Sum::when_produced`](crate::Sum::when_produced) may change its rows and counters meanwhile.
    pub unsafe fn from_raw(
        address: u64,
        dtype: DType,
        shape: [usize; 2],
        strides: [usize; 2],
        backend: Backend,
    ) -> Self {
        Self { strides, ..Self::new(address, dtype, shape, backend, Owner::Caller) }
    }

    pub(crate) fn new(
        address: u64,
        dtype: DType,
        [rows, columns]: [usize; 2],
        backend: Backend,
        owner: Owner,
    ) -> Self {
        let strides = [columns, 1];
        Self {
            address,
            dtype,
            rows,
            columns,
            strides,
            backend,
            owner,
            tracked: None,
            borrow: PhantomData,
        }
    }

    /// The address of the first element, for the caller's own kernels.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Rows and columns.
    pub fn shape(&self) -> [usize; 2] {
        [self.rows, self.columns]
    }

    /// Some of the rows.
    pub fn slice(self, rows: Range<usize>) -> Result<Self> {
        if rows.start > rows.end || rows.end > self.rows {
            return Err(Error::invalid(
                format!("rows {rows:?} are not in a tensor of {} rows", self.rows),
                "take a range inside it",
            ));
        }
        let skipped = rows.start * self.strides[0] * self.dtype.size();
        Ok(Self { address: self.address + skipped as u64, rows: rows.len(), ..self })
    }

    /// The same memory with rows and columns swapped, as for column-major scales.
    #[must_use]
    pub fn transposed(self) -> Self {
        let strides = [self.strides[1], self.strides[0]];
        Self { rows: self.columns, columns: self.rows, strides, ..self }
    }

    pub(crate) fn row_bytes(&self) -> usize {
        self.columns.saturating_mul(self.dtype.size())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.rows == 0 || self.columns == 0
    }

    pub(crate) fn is_contiguous(&self) -> bool {
        self.is_empty()
            || (self.rows == 1 || self.strides[0] == self.columns)
                && (self.columns == 1 || self.strides[1] == 1)
    }

    /// Bytes from the first element to the end of the last.
    pub(crate) fn extent(&self) -> usize {
        if self.is_empty() {
            return 0;
        }
        let last_row = (self.rows - 1).saturating_mul(self.strides[0]);
        let last_column = (self.columns - 1).saturating_mul(self.strides[1]);
        last_row.saturating_add(last_column).saturating_add(1).saturating_mul(self.dtype.size())
    }
}

/// A tensor that a call writes.
#[derive(Debug)]
pub struct ViewMut<'a>(pub(crate) View<'a>);

impl<'a> ViewMut<'a> {
    /// Host memory as rows of `columns` elements.
    pub fn from_slice<T: Element>(elements: &'a mut [T], columns: usize) -> Result<Self> {
        let shape = shape_of(elements.len(), columns)?;
        let address = elements.as_mut_ptr() as u64;
        Ok(Self(View::new(address, T::DTYPE, shape, Backend::Host, Owner::Caller)))
    }

    /// GPU memory, as for [`View::from_cuda`].
    pub fn from_cuda<T: Element>(elements: &'a mut CudaSlice<T>, columns: usize) -> Result<Self> {
        let (view, (address, tracked)) =
            (View::like(elements, columns)?, TrackedSlice::write(elements));
        Ok(Self(View { address, tracked: Some(tracked), ..view }))
    }

    /// Makes a view writable.
    ///
    /// # Safety
    /// The memory must be writable, its elements distinct, and nothing else may use it until the
    /// calls that were given the view have finished on their stream.
    pub unsafe fn from_view(view: View<'a>) -> Self {
        Self(view)
    }

    /// Some of the rows.
    pub fn slice(self, rows: Range<usize>) -> Result<Self> {
        self.0.slice(rows).map(Self)
    }

    /// The same memory with rows and columns swapped, as for column-major scales.
    #[must_use]
    pub fn transposed(self) -> Self {
        Self(self.0.transposed())
    }
}

impl<'a> Argument<'a> for View<'a> {
    fn slices(&self) -> impl IntoIterator<Item = Option<TrackedSlice>> {
        [self.tracked]
    }
}

impl<'a> Argument<'a> for ViewMut<'a> {
    fn slices(&self) -> impl IntoIterator<Item = Option<TrackedSlice>> {
        self.0.slices()
    }
}

fn shape_of(elements: usize, columns: usize) -> Result<[usize; 2]> {
    if columns == 0 || !elements.is_multiple_of(columns) {
        return Err(Error::invalid(
            format!("{elements} elements do not make rows of {columns}"),
            "give a positive row length that divides the slice's",
        ));
    }
    Ok([elements / columns, columns])
}
