//! Reads and writes what a caller points to.
//!
//! # Safety
//! Each pointer is null, or valid for its type. A structure is valid for as many bytes as its `size`.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::str::FromStr;

use crate::status::{Result, invalid};

/// A larger `size` was never set.
const MOST_BYTES: usize = 4096;

/// A structure that can grow.
///
/// # Safety
/// It is `repr(C)`, starts with its size as a `usize`, and is valid as all zeros. It has no padding
/// at its end, where a later field would find what an earlier program left undefined.
pub(crate) unsafe trait Growing: Sized {}

unsafe fn size_of_given<T: Growing>(name: &str, given: *const T) -> Result<usize> {
    // SAFETY: by the contracts of this module and of `Growing`.
    let size = unsafe { required(name, given.cast_mut())?.cast::<usize>().read() };
    match size {
        1..=MOST_BYTES if size.is_multiple_of(align_of::<T>()) => Ok(size),
        _ => Err(invalid(format!("the size in {name} is {size}"), "set it to its sizeof")),
    }
}

/// The fields that an older caller lacks are zero. Those that only a newer one has must be.
pub(crate) unsafe fn read<T: Growing>(name: &str, given: *const T) -> Result<T> {
    let mut own = MaybeUninit::<T>::zeroed();
    // SAFETY: by the contracts of this module and of `Growing`.
    unsafe {
        let (size, bytes) = (size_of_given(name, given)?, given.cast::<u8>());
        if (size_of::<T>()..size).any(|offset| bytes.add(offset).read() != 0) {
            let cause = format!("{name} sets fields that this library does not have");
            return Err(invalid(cause, "link the library that came with the header"));
        }
        bytes.copy_to_nonoverlapping(own.as_mut_ptr().cast(), size.min(size_of::<T>()));
        Ok(own.assume_init())
    }
}

/// Writes the fields that the caller's structure has, and leaves its `size`.
pub(crate) unsafe fn write<T: Growing>(name: &str, to: *mut T, value: T) -> Result {
    // SAFETY: by the contracts of this module and of `Growing`.
    unsafe {
        let bytes = size_of_given(name, to)?.min(size_of::<T>()) - size_of::<usize>();
        let fields = (&raw const value).byte_add(size_of::<usize>()).cast::<u8>();
        fields.copy_to_nonoverlapping(to.byte_add(size_of::<usize>()).cast(), bytes);
    }
    Ok(())
}

pub(crate) fn required<T>(name: &str, pointer: *mut T) -> Result<NonNull<T>> {
    NonNull::new(pointer).ok_or_else(|| invalid(format!("{name} is null"), "pass a valid pointer"))
}

/// Gives a caller's output the result of `make`, which runs only if there is such an output.
pub(crate) unsafe fn output<T>(name: &str, to: *mut T, make: impl FnOnce() -> Result<T>) -> Result {
    let to = required(name, to)?;
    // SAFETY: by this module's contract.
    make().map(|value| unsafe { to.write(value) })
}

/// Writes the first `capacity` values, unless `to` is null.
pub(crate) unsafe fn fill<T>(to: *mut T, capacity: usize, values: impl IntoIterator<Item = T>) {
    for (index, value) in values.into_iter().take(capacity).enumerate().filter(|_| !to.is_null()) {
        // SAFETY: the caller has room for `capacity`.
        unsafe { to.add(index).write(value) };
    }
}

/// A setting by its name, or `None` for null.
pub(crate) unsafe fn parse<T: FromStr<Err = ferro_ep::Error>>(
    text: *const c_char,
) -> Result<Option<T>> {
    // SAFETY: by this module's contract.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy());
    Ok(text.map(|text| text.parse()).transpose()?)
}

/// `None` for 0, which stands for the default.
pub(crate) fn if_set(value: usize) -> Option<usize> {
    (value != 0).then_some(value)
}
