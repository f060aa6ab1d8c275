//! The calls of a simulated process that only tests make.

use super::Process;
use super::state::*;
use crate::Result;
use crate::sys::cuda::api::*;
use crate::sys::cuda::testing::application::Application;

const CAPTURE_INVALIDATED: u32 = 901;

impl Application for Process {
    fn create_pool(&self, ordinal: usize, types: HandleTypes) -> Result<usize> {
        self.global("cuMemPoolCreate", |state| {
            let (pool, _) = state.allocate(
                self.index,
                Source::Pool,
                (MemLocation::Device(ordinal), types),
                0,
            )?;
            Ok(state.processes[self.index].new_handle(Object::Pool, Some(pool)))
        })
    }

    fn alloc_from_pool(&self, pool: usize, bytes: usize) -> Result<u64> {
        self.alloc("cuMemAllocFromPoolAsync", Source::Pooled(pool), bytes)
    }

    fn alloc_managed(&self, bytes: usize) -> Result<u64> {
        self.alloc("cuMemAllocManaged", Source::Managed, bytes)
    }

    fn access(&self, address: u64, by: MemLocation) -> Result<Option<Access>> {
        self.local("cuMemGetAccess", |process| {
            Ok(process.region(address)?.1.access.get(&by).copied())
        })
    }

    fn is_rdma_capable(&self, address: u64) -> Result<bool> {
        self.global("cuPointerGetAttribute", |state| {
            let memory = state.processes[self.index].region(address)?.1.memory;
            Ok(state.memories[memory].rdma)
        })
    }

    fn free_bytes(&self) -> Result<usize> {
        self.global("cuMemGetInfo", |state| Ok(CAPACITY - state.bytes_in_use()))
    }

    fn current_context(&self) -> Result<usize> {
        self.local("cuCtxGetCurrent", |process| {
            Ok(process.thread().contexts.last().map_or(0, |&c| c))
        })
    }

    fn reset(&self, _: usize) -> Result<()> {
        self.local("cuDevicePrimaryCtxReset", |process| {
            process.context_ids = new_context_ids();
            for (object, _) in process.objects.extract_if(|object, _| object.dies_with_context()) {
                if let Object::Legacy(base) | Object::LegacyImport(base) = object {
                    process.regions.remove(&base);
                    process.taken.remove(&base);
                }
            }
            Ok(())
        })
    }

    fn begin_capture(&self, _: RawStream) -> Result<()> {
        self.local("cuStreamBeginCapture", |process| {
            process.capture = Some(true);
            Ok(())
        })
    }

    fn end_capture(&self, _: RawStream) -> Result<()> {
        self.local("cuStreamEndCapture", |process| {
            require(process.capture.take() == Some(true), CAPTURE_INVALIDATED)
        })
    }
}
