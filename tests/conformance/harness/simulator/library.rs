//! Builds and loads the C++ of `simulator/`. Its `runtime/api.h` describes these functions.

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_char, c_void};
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;
use std::sync::{LazyLock, Mutex};
use std::time::Duration;
use std::{env, thread};

use ferro_ep::testing::{Grid, Mapping, SimulatedNetwork};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

/// A simulated machine.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Machine(*mut c_void);

// SAFETY: only `advance` is bound to a thread.
unsafe impl Send for Machine {}

/// What one GPU has done so far. Bytes and packets are counted only with the steady seed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Costs {
    /// Executions of a system fence by a warp.
    pub fences: u64,
    pub remote_bytes: u64,
    /// Remote accesses: one for each 128-byte line that an instruction of a warp touches.
    pub packets: u64,
    /// How often the scheduler has run one of its warps.
    pub turns: u64,
    /// When the last thread of its latest kernel exited, in nanoseconds.
    pub last_exit: u64,
}

/// How the machine runs a [`SimulatedNetwork`].
#[repr(C)]
pub struct Network<'a> {
    context: &'a SimulatedNetwork,
    due_at: u64,
    notice_command: extern "C" fn(&SimulatedNetwork, u64, u32) -> u64,
    run_next: extern "C" fn(&SimulatedNetwork, u64, &mut u32) -> u64,
}

impl<'a> Network<'a> {
    pub fn of(network: &'a SimulatedNetwork) -> Self {
        fn due_at(network: &SimulatedNetwork) -> u64 {
            network.next_event().map_or(u64::MAX, |time| time.as_nanos() as u64)
        }
        extern "C" fn notice_command(network: &SimulatedNetwork, now: u64, gpu: u32) -> u64 {
            network.set_time(Duration::from_nanos(now));
            network.notice_command(gpu as usize);
            due_at(network)
        }
        extern "C" fn run_next(network: &SimulatedNetwork, now: u64, gpu: &mut u32) -> u64 {
            network.set_time(Duration::from_nanos(now));
            *gpu = network.run_next().map_or(*gpu, |rank| rank as u32);
            due_at(network)
        }
        Self { context: network, due_at: due_at(network), notice_command, run_next }
    }
}

#[repr(C)]
struct Kernel {
    entry: usize,
    module: usize,
    name: *const c_char,
}

macro_rules! api {
    ($($name:ident($($parameter:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($parameter),*) $(-> $result)?,)*
        }

        pub static API: LazyLock<Api> = LazyLock::new(|| Api {
            // SAFETY: the signatures are those of the header, and the runtime is never unloaded.
            $($name: *unsafe { LIBRARIES[0].0.get(concat!("simulator_", stringify!($name))) }.unwrap(),)*
        });
    };
}

api! {
    create(u64, u32) -> Machine;
    destroy(Machine);
    launch(Machine, u32, usize, Grid, *const c_void, *const Mapping, usize);
    copy(Machine, u32, u64, u64, usize);
    fill(Machine, u32, u64, u8, usize);
    stop(Machine, u32, u64, u64);
    unmap(Machine, u32, u32);
    advance(Machine, u64, *const Network) -> *const c_char;
    is_idle(Machine, u32) -> bool;
    now(Machine) -> u64;
    costs(Machine, u32) -> Costs;
    last_standstill(Machine) -> *const c_char;
}

/// The runtime and then the modules, each with its handle from `dlopen`.
static LIBRARIES: LazyLock<Vec<(Library, usize)>> = LazyLock::new(|| {
    let open = |(index, path)| {
        // The modules take the runtime's symbols from the global scope.
        let flags = if index == 0 { RTLD_NOW | RTLD_GLOBAL } else { RTLD_NOW };
        // SAFETY: these libraries have no initialisers of their own.
        let handle = unsafe { Library::open(Some(path), flags) }.unwrap().into_raw();
        // SAFETY: that is the handle of an open library.
        (unsafe { Library::from_raw(handle) }, handle as usize)
    };
    build().lines().enumerate().map(open).collect()
});

/// Returns the libraries' paths. The sweep of removals names a build of its own instead.
fn build() -> String {
    if let Some(list) = env::var_os("FERRO_EP_SIMULATOR_LIBRARIES") {
        return fs::read_to_string(list).unwrap();
    }
    let out = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("simulator");
    let lock = File::create(out.with_extension("lock")).unwrap();
    lock.lock().unwrap();
    let made = Command::new("make")
        .args(["--silent", "-C", concat!(env!("CARGO_MANIFEST_DIR"), "/simulator")])
        .arg(format!("--jobs={}", thread::available_parallelism().unwrap()))
        .arg(format!("OUT={}", out.display()))
        .status();
    assert!(made.unwrap().success(), "the simulator did not build; run `scripts/setup simulator`");
    fs::read_to_string(out.join("libraries")).unwrap()
}

/// The address of a `Kernel` that lives for ever.
pub fn find_kernel(name: &CStr) -> Option<usize> {
    static FOUND: LazyLock<Mutex<HashMap<CString, Option<usize>>>> = LazyLock::new(Mutex::default);
    let find = |(library, module): &(Library, usize)| {
        // SAFETY: the symbol is read as an address only.
        let entry = *unsafe { library.get::<usize>(name) }.ok()?;
        let kernel = Kernel { entry, module: *module, name: name.to_owned().into_raw() };
        Some(Box::into_raw(Box::new(kernel)) as usize)
    };
    *FOUND.lock().unwrap().entry(name.into()).or_insert_with(|| LIBRARIES.iter().find_map(find))
}
