//! Loading and launching kernels.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::sync::{Arc, Mutex, Weak};

use super::api::{Driver, Launch, Object};
use super::owned::Owned;
use super::{Device, RawStream, status};
use crate::error::lock;
use crate::{Error, Result};

/// A loaded fatbin. The buffers of one context share it, since the driver takes milliseconds to load
/// one, and loads one at a time.
pub(crate) struct Module(Arc<Owned<usize>>);

impl Module {
    pub(crate) fn load(device: &Device, image: &'static [u8]) -> Result<Self> {
        /// The context's id, and the image's address.
        type Key = (u64, usize);
        static LOADED: Mutex<BTreeMap<Key, Weak<Owned<usize>>>> = Mutex::new(BTreeMap::new());

        let Some(context) = device.context_id() else { return Self::load_anew(device, image) };
        let (key, mut loaded) = ((context, image.as_ptr().addr()), lock(&LOADED));
        if let Some(module) = loaded.get(&key).and_then(Weak::upgrade) {
            return Ok(Self(module));
        }
        let module = Self::load_anew(device, image)?;
        loaded.retain(|_, module| module.strong_count() > 0);
        loaded.insert(key, Arc::downgrade(&module.0));
        Ok(module)
    }

    fn load_anew(device: &Device, image: &'static [u8]) -> Result<Self> {
        let module = Owned::new(device, Object::Module, |driver| driver.load_module(image));
        Ok(Self(Arc::new(module.map_err(|error| blame_old_driver(device, error))?)))
    }

    /// Loads a kernel now. Loading waits for running kernels, so at the first launch it could
    /// deadlock with another rank's kernel that is waiting for this launch.
    pub(crate) fn kernel(&self, name: &CStr, max_dynamic_shared_bytes: usize) -> Result<Kernel> {
        self.0.device.call(|driver| {
            let function = driver.function(self.0.raw, name)?;
            match driver.load_function(function) {
                // Before 12.4, looking a function up loads it.
                Ok(()) | Err(Error::DriverTooOld { .. }) => {}
                Err(error) => return Err(error),
            }
            driver.allow_shared_bytes(function, max_dynamic_shared_bytes)?;
            let module = self.0.clone();
            Ok(Kernel { function, module, overlaps: false, is_remote: false, prefers_pairs: false })
        })
    }
}

/// The CUDA release that compiled the kernels, as the driver numbers it: 13000 is 13.0.
fn nvcc_version() -> Option<u32> {
    let (major, minor) = env!("FERRO_EP_NVCC_VERSION").split_once('.')?;
    Some(major.parse::<u32>().ok()? * 1000 + minor.parse::<u32>().ok()? * 10)
}

/// A driver that is older than the compiler reports the kernels as corrupt or unsuitable. This
/// replaces such an error by one that gives both versions.
fn blame_old_driver(device: &Device, error: Error) -> Error {
    use status::{INVALID_IMAGE, INVALID_PTX, NO_BINARY_FOR_GPU, UNSUPPORTED_PTX_VERSION};
    let Error::Driver {
        code: code @ (INVALID_IMAGE | NO_BINARY_FOR_GPU | INVALID_PTX | UNSUPPORTED_PTX_VERSION),
        ..
    } = error
    else {
        return error;
    };
    let (Some(needed), Ok(found)) = (nvcc_version(), device.driver().version()) else {
        return error;
    };
    if found >= needed {
        return error;
    }
    let release = |version: u32| format!("CUDA {}.{}", version / 1000, version % 1000 / 10);
    let branch = match needed {
        12_080 => " (570 or later)",
        12_090 => " (575 or later)",
        13_000 => " (580 or later)",
        _ => "",
    };
    let (needed, found) = (release(needed), release(found));
    Error::unsupported(
        format!(
            "the driver supports {found} and cannot load the kernels, which were built with \
             {needed} (CUDA error {code})"
        ),
        format!(
            "install a driver for {needed}{branch}, or build FerroEP with CUDA_HOME set to a \
             toolkit that the driver supports, 12.8 or later"
        ),
    )
}

/// A kernel that is ready to launch. Keeps its module loaded.
#[derive(Clone)]
pub(crate) struct Kernel {
    function: usize,
    module: Arc<Owned<usize>>,
    overlaps: bool,
    is_remote: bool,
    prefers_pairs: bool,
}

impl Kernel {
    /// For a kernel that starts with `griddepcontrol.wait`: its launch then overlaps the end of the
    /// kernel before it, if the GPU can do that and the driver can capture it in a graph.
    pub(crate) fn overlapping(self) -> Result<Self> {
        Ok(Self { overlaps: self.is_hopper_with_driver(12_030)?, ..self })
    }

    /// For a kernel that stores to other GPUs: the fences of kernels that run beside it then do not
    /// wait for those stores. It shares flags with such kernels only at system scope.
    pub(crate) fn remote(self) -> Result<Self> {
        Ok(Self { is_remote: self.is_hopper_with_driver(12_000)?, ..self })
    }

    /// If `wanted`, an even grid takes SMs two at a time, and so leaves whole pairs to the clusters of
    /// a GEMM that runs beside it. A lone free SM is then of no use to it.
    pub(crate) fn in_pairs(self, wanted: bool) -> Result<Self> {
        Ok(Self { prefers_pairs: wanted && self.is_hopper_with_driver(12_000)?, ..self })
    }

    /// Later GPUs and drivers count too.
    fn is_hopper_with_driver(&self, version: u32) -> Result<bool> {
        let device = &self.module.device;
        Ok(device.compute_capability().0 >= 9 && device.driver().version()? >= version)
    }

    /// # Safety
    /// The kernel's one parameter must have the layout of `A`, and all that it touches must stay
    /// valid until it has run.
    pub(crate) unsafe fn launch<A>(
        &self,
        stream: RawStream,
        blocks: u32,
        threads: u32,
        shared_bytes: u32,
        argument: &A,
    ) -> Result<()> {
        let Self { overlaps, is_remote, prefers_pairs, .. } = *self;
        let in_pairs = prefers_pairs && blocks.is_multiple_of(2);
        let launch =
            Launch { stream, blocks, threads, shared_bytes, overlaps, is_remote, in_pairs };
        let argument = std::ptr::from_ref(argument).cast();
        // SAFETY: the caller guarantees the argument's layout, and the memory that it names.
        let launch =
            |driver: &dyn Driver| unsafe { driver.launch(self.function, launch, argument) };
        // A framework's thread has the context already, and asking costs less than pushing it.
        let device = &self.module.device;
        if device.driver().is_current(device.context())? {
            return launch(device.driver());
        }
        device.call(launch)
    }
}
