//! The allocator behind a `torch.cuda.MemPool`.
//!
//! PyTorch gives an allocator no context. A pool therefore gets its heap as one block, which is
//! offered to the next allocation of the thread. All its later segments are ordinary memory.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};

use ferro_ep::memory::Device;
use ferro_ep::{Result, Tensor, cuda_call};
use parking_lot::Mutex;

thread_local! {
    static OFFERED: RefCell<Option<Tensor>> = const { RefCell::new(None) };
}

/// The blocks that PyTorch holds, by address.
static LENT: Mutex<BTreeMap<u64, Tensor>> = Mutex::new(BTreeMap::new());

/// Offers `block` to the first segment that this thread asks for during `allocate`.
pub(super) fn offering<T>(block: Tensor, allocate: impl FnOnce() -> T) -> T {
    OFFERED.set(Some(block));
    let outcome = allocate();
    OFFERED.set(None);
    outcome
}

/// Null tells PyTorch that the GPU is out of memory.
#[unsafe(no_mangle)]
extern "C" fn ferro_ep_torch_allocate(
    bytes: usize,
    device: c_int,
    _stream: *mut c_void,
) -> *mut c_void {
    let address = match OFFERED.take().filter(|block| block.view().shape()[0] >= bytes) {
        Some(block) => {
            let address = block.view().address();
            LENT.lock().insert(address, block);
            address
        }
        None => {
            let mut address = 0;
            // SAFETY: the driver writes only the address.
            let allocate = || unsafe { cuda_call!(cuMemAlloc_v2(&raw mut address, bytes)) };
            in_context(device, allocate).map_or(0, |()| address)
        }
    };
    address as *mut c_void
}

/// Like `cudaFree`, which PyTorch counts on, it waits for the work that may use the memory.
#[unsafe(no_mangle)]
extern "C" fn ferro_ep_torch_free(
    address: *mut c_void,
    _bytes: usize,
    device: c_int,
    _: *mut c_void,
) {
    let block = LENT.lock().remove(&(address as u64));
    // A failure means that the context has gone, and its memory with it.
    let _ = in_context(device, || match block {
        // SAFETY: it takes no argument.
        Some(_) => unsafe { cuda_call!(cuCtxSynchronize()) },
        // SAFETY: it came from `cuMemAlloc` above, and PyTorch frees a segment once.
        None => unsafe { cuda_call!(cuMemFree_v2(address as u64)) },
    });
}

fn in_context(device: c_int, call: impl FnOnce() -> Result<()>) -> Result<()> {
    Device::open(device as usize)?.with_context(call)
}
