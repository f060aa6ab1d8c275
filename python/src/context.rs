//! Driver calls that need no engine.

use std::ffi::c_int;

use cudarc::driver::{DriverError, result, sys};

/// A GPU's primary context.
///
/// Only for a GPU that PyTorch is using: the driver is then loaded, and the context stays alive.
#[derive(Clone, Copy)]
pub(crate) struct Context(usize);

impl Context {
    pub(crate) fn of(ordinal: c_int) -> Result<Self, DriverError> {
        let device = result::device::get(ordinal)?;
        // SAFETY: the device is valid, and the release undoes the retain.
        unsafe {
            let context = result::primary_ctx::retain(device)?;
            result::primary_ctx::release(device).map(|()| Self(context as usize))
        }
    }

    /// Runs `call` in it, and leaves the thread's own as it was.
    pub(crate) fn run<T>(
        self,
        call: impl FnOnce() -> Result<T, DriverError>,
    ) -> Result<T, DriverError> {
        // SAFETY: the context is alive, and the pop undoes the push.
        unsafe {
            sys::cuCtxPushCurrent_v2(self.0 as _).result()?;
            let outcome = call();
            sys::cuCtxPopCurrent_v2(&mut std::ptr::null_mut()).result().and(outcome)
        }
    }
}
