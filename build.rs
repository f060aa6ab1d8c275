//! Compiles the kernels to embedded fatbins, and generates the Rust side of `csrc/abi.h`.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::{env, fs};

const MODULES: [&str; 4] = ["plan", "dispatch", "combine", "weights"];
const ARCHITECTURES: &str = "80,90,100";

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() {
    if let Err(error) = build() {
        println!("cargo::error={error}");
    }
}

fn build() -> Result<()> {
    println!("cargo::rerun-if-changed=csrc");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let nvcc = find_nvcc()?;
    let jobs: Vec<_> = MODULES.iter().map(|module| compile(&nvcc, module, &out)).collect();
    generate_bindings(&out)?;
    for (module, job) in MODULES.iter().zip(jobs) {
        let (mut child, scratch) = job?;
        if !child.wait()?.success() {
            let nvcc = nvcc.display();
            return Err(
                format!("{nvcc} failed on csrc/{module}.cu; it must be 12.8 or later").into()
            );
        }
        keep_ptx(&scratch, &out)?;
    }
    Ok(())
}

fn variable(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn find_nvcc() -> Result<PathBuf> {
    if let Some(nvcc) = variable("NVCC") {
        return Ok(nvcc.into());
    }
    let installed = env::current_dir()?.join(".tools/cuda/nvidia/cu13/bin");
    let toolkit = variable("CUDA_HOME").map(|home| Path::new(&home).join("bin"));
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = [installed].into_iter().chain(toolkit).chain(env::split_paths(&path));
    let mut candidates = folders.chain(["/usr/local/cuda/bin".into()]).map(|bin| bin.join("nvcc"));
    candidates.find(|nvcc| nvcc.is_file()).ok_or_else(|| {
        "nvcc was not found; set NVCC or CUDA_HOME, or run `make build`, which installs it".into()
    })
}

fn compile(nvcc: &Path, module: &str, out: &Path) -> Result<(Child, PathBuf)> {
    // cc chooses the host compiler. Its own CUDA rules make objects, which would need cudart.
    let host = cc::Build::new().cpp(true).try_get_compiler()?;
    let scratch = out.join(module);
    fs::create_dir_all(&scratch)?;
    let mut command = Command::new(nvcc);
    command.arg("-ccbin").arg(host.path());
    command.args(["-fatbin", "-std=c++17", "-O3", "-lineinfo", "-Xfatbin=-compress-all"]);
    let architectures = variable("FERRO_EP_CUDA_ARCHS").unwrap_or(ARCHITECTURES.into());
    let mut architectures = architectures.split(',').peekable();
    while let Some(sm) = architectures.next() {
        // PTX of the newest one serves GPUs that are newer still.
        let ptx = if architectures.peek().is_none() { format!(",compute_{sm}") } else { "".into() };
        command.arg(format!("-gencode=arch=compute_{sm},code=[sm_{sm}{ptx}]"));
    }
    command.arg("--keep").arg("--keep-dir").arg(&scratch);
    command.arg("-o").arg(out.join(format!("{module}.fatbin"))).arg(format!("csrc/{module}.cu"));
    let child = command.spawn().map_err(|error| format!("{}: {error}", nvcc.display()))?;
    Ok((child, scratch))
}

/// Keeps the PTX, which a test reads, and drops nvcc's other intermediate files.
fn keep_ptx(scratch: &Path, out: &Path) -> Result<()> {
    for file in fs::read_dir(scratch)? {
        let file = file?;
        if file.path().extension().is_some_and(|extension| extension == "ptx") {
            fs::rename(file.path(), out.join(file.file_name()))?;
        }
    }
    Ok(fs::remove_dir_all(scratch)?)
}

fn generate_bindings(out: &Path) -> Result<()> {
    let bindings = bindgen::builder()
        .header("csrc/abi.h")
        .allowlist_file("csrc/abi.h")
        .prepend_enum_name(false)
        .derive_default(true)
        .generate()?;
    Ok(bindings.write_to_file(out.join("abi.rs"))?)
}
