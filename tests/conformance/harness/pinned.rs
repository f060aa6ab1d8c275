//! Pinned host memory, through which tensors are filled and read.
//!
//! The driver copies pageable memory for one thread at a time, which is slow when ranks are threads.

use std::ptr::null_mut;
use std::sync::Mutex;

use cudarc::driver::sys::CU_MEMHOSTALLOC_PORTABLE;
use ferro_ep::cuda_call;
use ferro_ep::memory::Device;

const BLOCKS: usize = 12;
const BLOCK_BYTES: usize = 8 << 20;

static FREE: Mutex<Vec<&'static mut [u8]>> = Mutex::new(Vec::new());

/// It must come before the first call, since pinning may wait for running kernels.
pub fn allocate(device: &Device) {
    let (mut start, bytes) = (null_mut(), BLOCKS * BLOCK_BYTES);
    // SAFETY: writes only to a local.
    let pin =
        || unsafe { cuda_call!(cuMemHostAlloc(&raw mut start, bytes, CU_MEMHOSTALLOC_PORTABLE)) };
    device.with_context(pin).unwrap();
    // SAFETY: nothing else has these bytes, and they are never freed.
    let all = unsafe {
        start.cast::<u8>().write_bytes(0, bytes);
        std::slice::from_raw_parts_mut(start.cast::<u8>(), bytes)
    };
    FREE.lock().unwrap().extend(all.chunks_mut(BLOCK_BYTES));
}

/// Lends `work` so many copies of `byte`, which are pinned if a block is free and large enough.
pub fn with_bytes<T>(byte: u8, count: usize, work: impl FnOnce(&mut [u8]) -> T) -> T {
    let block = FREE.lock().unwrap().pop_if(|block| block.len() >= count);
    let Some(block) = block else { return work(&mut vec![byte; count]) };
    block[..count].fill(byte);
    let result = work(&mut block[..count]);
    FREE.lock().unwrap().push(block);
    result
}
