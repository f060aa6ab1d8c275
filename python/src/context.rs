//! Driver calls that need no engine.

use std::ffi::c_int;

use cudarc::driver::{DriverError, result, sys};

/// Runs `call` in a GPU's primary context, and leaves the thread's own as it was.
///
/// Only for a GPU that PyTorch is using: the driver is then loaded, and the context stays alive.
pub(crate) fn in_context<T>(
    ordinal: c_int,
    call: impl FnOnce() -> Result<T, DriverError>,
) -> Result<T, DriverError> {
    let device = result::device::get(ordinal)?;
    // SAFETY: the device is valid, and the retain and the push are each undone once.
    unsafe {
        let context = result::primary_ctx::retain(device)?;
        let outcome = sys::cuCtxPushCurrent_v2(context).result().and_then(|()| {
            let outcome = call();
            sys::cuCtxPopCurrent_v2(&mut std::ptr::null_mut()).result().and(outcome)
        });
        result::primary_ctx::release(device).and(outcome)
    }
}
