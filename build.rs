//! Compiles the kernels to embedded fatbins, and generates the Rust side of `csrc/kernel_args.h`.
//!
//! Without nvcc the fatbins are empty and `cfg!(no_kernels)` holds: only the host backend works.
//! `FERRO_EP_NVCC_VERSION` tells the crate which release compiled them, such as `13.0`.

use std::error::Error;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::{self, Command, Stdio};
use std::{env, fs, thread};

const MODULES: [&str; 11] = [
    "throughput/route",
    "throughput/dispatch",
    "throughput/combine",
    "throughput/weights",
    "low_latency/dispatch",
    "low_latency/combine",
    "internode/run",
    "replicas/balance",
    "replicas/transfer",
    "compat/tables",
    "probe/links",
];
const ARCHITECTURES: &str = "80,90,100";
const OLDEST_NVCC: (u32, u32) = (12, 8);

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

fn main() {
    if let Err(error) = build() {
        println!("cargo::error={error}");
        // Only then does cargo show this script's stderr, where the compiler has given its reasons.
        process::exit(1);
    }
}

fn build() -> Result<()> {
    println!("cargo::rerun-if-changed=csrc");
    println!("cargo::rustc-check-cfg=cfg(no_kernels)");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let kernels = out.join("kernels");
    if kernels.exists() {
        fs::remove_dir_all(&kernels)?;
    }
    fs::create_dir(&kernels)?;
    match Nvcc::for_this_build()? {
        Some(nvcc) => {
            // Cargo runs this script for each profile and feature set, and no kernel depends on those.
            let cache = variable("FERRO_EP_KERNEL_CACHE").map_or(out.join("cache"), PathBuf::from);
            compile_kernels(&nvcc, &cache, &kernels)?;
        }
        None => omit_kernels(&kernels)?,
    }
    generate_bindings(&out)
}

fn compile_kernels(nvcc: &Nvcc, cache: &Path, kernels: &Path) -> Result<()> {
    println!("cargo::rustc-env=FERRO_EP_NVCC_VERSION={}.{}", nvcc.release.0, nvcc.release.1);
    thread::scope(|scope| {
        for job in MODULES.map(|module| scope.spawn(move || nvcc.compiled(module, cache))) {
            for file in fs::read_dir(job.join().map_err(|_| "a compiling thread panicked")??)? {
                let file = file?;
                fs::copy(file.path(), kernels.join(file.file_name()))?;
            }
        }
        Ok(())
    })
}

/// The files and the variable still exist, so that the same Rust compiles in both kinds of build.
fn omit_kernels(kernels: &Path) -> Result<()> {
    println!("cargo::rustc-cfg=no_kernels");
    println!("cargo::rustc-env=FERRO_EP_NVCC_VERSION=");
    for module in MODULES {
        fs::write(kernels.join(format!("{}.fatbin", file_stem(module))), [])?;
    }
    Ok(())
}

/// A module's folder is part of its files' names, since both protocols have a `dispatch.cu`.
fn file_stem(module: &str) -> String {
    module.replace('/', "_")
}

fn variable(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// `scripts/setup` searches in the same order, and installs into `.tools`.
fn find_nvcc() -> Option<PathBuf> {
    if let Some(nvcc) = variable("NVCC") {
        return Some(nvcc.into());
    }
    let toolkit = variable("CUDA_HOME").map(|home| Path::new(&home).join("bin"));
    // It is read at run time, since checkouts that share a target folder also share this script.
    let checkout = env::var_os("CARGO_MANIFEST_DIR").unwrap_or_default();
    let installed = Path::new(&checkout).join(".tools/cuda/nvidia/cu13/bin");
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = toolkit.into_iter().chain([installed]).chain(env::split_paths(&path));
    let mut candidates = folders.chain(["/usr/local/cuda/bin".into()]).map(|bin| bin.join("nvcc"));
    candidates.find(|nvcc| nvcc.is_file())
}

/// What a command prints. Its errors go to this script's own stderr.
fn output_of(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.map_err(|error| format!("cannot run {program}: {error}; correct NVCC"))?;
    if !output.status.success() {
        return Err(format!("{program} failed, for the reason that it prints below").into());
    }
    Ok(String::from_utf8(output.stdout)?)
}

struct Nvcc {
    tool: cc::Tool,
    /// All that `nvcc --version` prints.
    version: String,
    release: (u32, u32),
}

impl Nvcc {
    /// `None` if this build has no kernels.
    fn for_this_build() -> Result<Option<Self>> {
        let architectures = variable("FERRO_EP_CUDA_ARCHS").unwrap_or(ARCHITECTURES.into());
        // Cargo keeps this script's output under clippy apart from that of a real build.
        if cfg!(clippy) || architectures == "none" {
            return Ok(None);
        }
        let Some(path) = find_nvcc() else {
            println!("cargo::rerun-if-env-changed=PATH");
            println!(
                "cargo::warning=nvcc was not found, so this build has only the host backend and \
                 cannot use a GPU; for one that can, install the CUDA toolkit, set CUDA_HOME and \
                 build again"
            );
            return Ok(None);
        };
        Self::new(&path, &architectures).map(Some)
    }

    fn new(path: &Path, architectures: &str) -> Result<Self> {
        let version = output_of(Command::new(path).arg("--version"))?;
        let release = release_in(&version).filter(|&release| release >= OLDEST_NVCC);
        let release = release.ok_or_else(|| {
            let (path, (major, minor)) = (path.display(), OLDEST_NVCC);
            format!(
                "{path} is not nvcc {major}.{minor} or later; point NVCC or CUDA_HOME at one that \
                 is (with neither set, pip and make bring their own), or set FERRO_EP_CUDA_ARCHS=none to build only the host backend"
            )
        })?;
        // SAFETY: there is no other thread yet. cc takes nvcc's path in no other way.
        unsafe { env::set_var("NVCC", path) };

        let mut build = cc::Build::new();
        // Cargo's profile must not reach the kernels: any `debug` would add -G.
        build.cuda(true).no_default_flags(true).inherit_rustflags(false).warnings(false);
        // Fatbins are launched through the driver, so that nothing links cudart.
        build.flags(["-fatbin", "-std=c++17", "-O3", "-lineinfo", "-Xfatbin=-compress-all"]);
        let architectures: Vec<_> = architectures.split(',').map(str::trim).collect();
        let number = |sm: &str| sm.trim_end_matches(char::is_alphabetic).parse::<u32>().ok();
        if let Some(sm) = architectures.iter().find(|sm| number(sm).is_none_or(|sm| sm < 80)) {
            let remedy =
                format!("list ones from 80 on, such as {ARCHITECTURES}, or set it to none");
            return Err(format!("FERRO_EP_CUDA_ARCHS has the architecture {sm:?}; {remedy}").into());
        }
        let newest = architectures.iter().max_by_key(|sm| number(sm));
        for sm in &architectures {
            // PTX of the newest one serves GPUs that are newer still.
            let ptx = if Some(sm) == newest { format!(",compute_{sm}") } else { String::new() };
            build.flag(format!("-gencode=arch=compute_{sm},code=[sm_{sm}{ptx}]"));
        }
        Ok(Self { tool: build.try_get_compiler()?, version, release })
    }

    fn command(&self, module: &str) -> Command {
        let mut command = self.tool.to_command();
        command.arg("-Icsrc").arg(format!("csrc/{module}.cu"));
        command
    }

    /// Changes with the compiler, its flags, and the text of any file that it says the module reads.
    fn digest(&self, module: &str) -> Result<u64> {
        let mut inputs = DefaultHasher::new();
        (&self.version, self.tool.args()).hash(&mut inputs);
        // This prints a rule for make, `TARGET : FILE \`, with one file on each line.
        let rule = output_of(self.command(module).arg("-MM"))?;
        for line in rule.split_once(" : ").ok_or("nvcc -MM printed no rule")?.1.lines() {
            let file = line.trim_end_matches('\\').trim().replace("\\ ", " ");
            fs::read(&file).map_err(|error| format!("{file}: {error}"))?.hash(&mut inputs);
        }
        Ok(inputs.finish())
    }

    /// The folder in `cache` that holds a module's fatbin, and its PTX for tests to read.
    fn compiled(&self, module: &str, cache: &Path) -> Result<PathBuf> {
        let stem = file_stem(module);
        let folder = cache.join(format!("{stem}-{:016x}", self.digest(module)?));
        if folder.exists() {
            return Ok(folder);
        }

        let scratch = folder.with_extension(process::id().to_string());
        fs::create_dir_all(&scratch)?;
        let fatbin = scratch.join(format!("{stem}.fatbin"));
        let mut command = self.command(module);
        output_of(command.args(["--keep", "--keep-dir"]).arg(&scratch).arg("-o").arg(&fatbin))?;
        for file in fs::read_dir(&scratch)?.collect::<Vec<_>>() {
            let file = file?.path();
            if file.extension().is_some_and(|extension| extension == "ptx") {
                let name = file.file_name().unwrap_or_default().display();
                fs::rename(&file, scratch.join(format!("{stem}.{name}")))?;
            } else if file != fatbin {
                fs::remove_file(file)?;
            }
        }
        // This fails if another build got there first, whose result is as good.
        fs::rename(&scratch, &folder).or_else(|_| fs::remove_dir_all(&scratch))?;
        Ok(folder)
    }
}

/// Reads a line such as `Cuda compilation tools, release 13.0, V13.0.88`.
fn release_in(version: &str) -> Option<(u32, u32)> {
    let (major, minor) = version.split_once("release ")?.1.split(',').next()?.split_once('.')?;
    Some((major.parse().ok()?, minor.parse().ok()?))
}

fn generate_bindings(out: &Path) -> Result<()> {
    let bindings = bindgen::builder()
        .headers([
            "csrc/internode/internode_args.h",
            "csrc/compat/table_args.h",
            "csrc/replicas/balance_args.h",
            "csrc/probe/probe_args.h",
        ])
        .clang_args(["-x", "c++", "-std=c++17", "-Icsrc"])
        .allowlist_file(".*csrc/.*_args.h")
        .disable_name_namespacing()
        // The other enums are indices, limits or bit flags, and become constants.
        .rustified_enum(
            "ferro_ep::(Operation|Scalar|IdsKind|Quantize|Fault|ReplicaCall|ReplicaStep)",
        )
        .prepend_enum_name(false)
        .derive_default(true)
        .parse_callbacks(Box::new(PlainData))
        .generate()?;
    Ok(bindings.write_to_file(out.join("kernel_args.rs"))?)
}

/// Lets the structures that travel between ranks be cast to bytes. The derive refuses padding.
#[derive(Debug)]
struct PlainData;

impl bindgen::callbacks::ParseCallbacks for PlainData {
    fn add_derives(&self, info: &bindgen::callbacks::DeriveInfo<'_>) -> Vec<String> {
        let derives: &[&str] = match info.name {
            "SendSlot" | "RecvEntry" | "Source" | "PlanSummary" | "CallHeader" | "Section"
            | "DomainMap" | "ReplicaHeader" | "Share" => &["bytemuck::Pod", "bytemuck::Zeroable"],
            "Operation" | "ReplicaCall" => &["bytemuck::CheckedBitPattern"],
            _ => &[],
        };
        derives.iter().map(|&derive| derive.into()).collect()
    }
}
