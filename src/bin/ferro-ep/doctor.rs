//! `ferro-ep doctor`: what each rank sees, how the ranks can share memory, and their links.

use std::env;
use std::time::Duration;

use ferro_ep::memory::{
    Device, DeviceInfo, HeapOptions, Imex, Location, Reachability, SymmetricHeap,
};
use ferro_ep::{Backend, Buffer, Config, ConfigBuilder, Error, Network, PeerLink};

use crate::args::GroupArgs;
use crate::failure::Result;
use crate::findings::{Carrier, Findings, Gpu, Link, Machine, Setup};
use crate::links::Peer;
use crate::report::{rounded, to_stdout};
use crate::team::{Team, host_name};

/// The fewest that can show whether memory can be shared.
pub const DEFAULT_RANKS: usize = 2;

/// A handle kind that does not work is only reported. The command fails if set-up does.
pub fn run(team: &Team, args: &GroupArgs) -> Result<()> {
    let machines = team.gather(inspect_machine())?;
    let all_have_gpus = machines.iter().all(|machine| !machine.gpus.is_empty());
    // If the flags ask for a GPU that is not there, examine the host backend and fail afterwards.
    let asked = args.backend();
    let on_gpus =
        !team.gather(all_have_gpus && matches!(asked, Ok(Backend::Cuda)))?.contains(&false);
    let (backend, location) = match on_gpus {
        true => (Backend::Cuda, Location::for_rank(team.group, None)?),
        false => (Backend::Host, Location::Host),
    };

    let survey = Reachability::survey(team.group, &location, args.timeout())?;
    let mut setup = Setup::default();
    if let Location::Cuda(device) = &location {
        (setup.device, setup.clique) = (Some(device.uuid().to_string()), device.clique_name());
    }
    let all_asked = !team.gather(asked.is_ok())?.contains(&false);
    let outcome = match all_asked {
        true => try_heap(team, args, &location, &mut setup)
            .and_then(|()| try_buffers(team, args, backend, &mut setup))
            .and_then(|()| measure_peers(team, args, &location, &mut setup)),
        false => Ok(()),
    };

    let setups = team.gather(setup)?;
    let findings = Findings { backend, machines, setups, survey, threads: team.world.is_none() };
    if team.leads() {
        let lines = if args.json { findings.json() } else { findings.text() };
        lines.into_iter().try_for_each(to_stdout)?;
    }
    asked?;
    Ok(outcome?)
}

fn inspect_machine() -> Machine {
    let (gpus, version) = (Device::list(), Device::driver_version().unwrap_or_default());
    let gpu = |DeviceInfo { uuid, name, .. }| Gpu { uuid: uuid.to_string(), name };
    Machine {
        host: host_name(),
        driver: version.map(|number| format!("CUDA {}.{}", number / 1000, number % 1000 / 10)),
        driver_error: gpus.as_ref().err().map(Error::to_string),
        cuda_visible_devices: env::var("CUDA_VISIBLE_DEVICES").ok(),
        gpus: gpus.into_iter().flatten().map(gpu).collect(),
        imex: Imex::detect().to_string(),
        built_with: (!cfg!(no_kernels)).then(|| format!("CUDA {}", env!("FERRO_EP_NVCC_VERSION"))),
    }
}

fn heap_options(args: &GroupArgs) -> HeapOptions {
    let mut options = HeapOptions::default();
    (options.handle, options.topology) = (args.handle(), args.topology);
    options.timeout = args.timeout();
    options
}

/// Finds the handle kind and the domains, which are worth showing even if no buffer can be made.
fn try_heap(
    team: &Team,
    args: &GroupArgs,
    location: &Location,
    setup: &mut Setup,
) -> ferro_ep::Result<()> {
    let heap = SymmetricHeap::new(team.group, location, &heap_options(args))?;
    setup.handle = Some(heap.handle_kind().to_string());
    setup.domain = (0..heap.ranks()).filter(|&rank| heap.base(rank).is_some()).collect();
    setup.warnings = heap.warnings().to_vec();
    heap.close(team.group)
}

/// Creates the smallest buffer, which loads every kernel, and on a GPU one with `mask_missing`.
fn try_buffers(
    team: &Team,
    args: &GroupArgs,
    backend: Backend,
    setup: &mut Setup,
) -> ferro_ep::Result<()> {
    let config = args.configure(Config::builder(1, 8, 1), backend);
    let create = |config: ConfigBuilder| Buffer::new(team.group, &config.build()?);
    let (buffer, on_gpus) = (create(config.clone()), backend == Backend::Cuda);
    setup.kernels_loaded = on_gpus.then_some(buffer.is_ok());
    let mut buffer = buffer?;
    setup.warnings = buffer.warnings().to_vec();
    setup.network = inspect_network(&buffer);
    if let Some((carrier, speed)) = setup.network.as_mut().zip(buffer.measure_link(team.group)?) {
        carrier.link = Some(Link {
            peer: speed.peer,
            latency_us: rounded(speed.latency.as_secs_f64() * 1e6),
            gbps: rounded(speed.bytes_per_second / 1e9),
        });
    }
    buffer.close(team.group)?;
    setup.mask_missing = on_gpus.then(|| {
        match create(config.mask_missing(true)).and_then(|buffer| buffer.close(team.group)) {
            Ok(()) => "works".into(),
            // Any further lines repeat the warnings.
            Err(error) => error.to_string().lines().next().unwrap_or_default().into(),
        }
    });
    Ok(())
}

fn measure_peers(
    team: &Team,
    args: &GroupArgs,
    location: &Location,
    setup: &mut Setup,
) -> ferro_ep::Result<()> {
    let Location::Cuda(device) = location else { return Ok(()) };
    let micros = |time: Duration| rounded(time.as_secs_f64() * 1e6);
    let peer = |link: PeerLink| Peer {
        peer: link.peer,
        same_gpu: link.same_gpu,
        latency_us: micros(link.latency),
        write_gbps: rounded(link.write_bytes_per_second / 1e9),
        read_gbps: rounded(link.read_bytes_per_second / 1e9),
        fence_us: micros(link.fence),
        loaded_fence_us: micros(link.loaded_fence),
    };
    let links = PeerLink::measure_all(team.group, device, &heap_options(args))?;
    setup.links = links.into_iter().map(peer).collect();
    Ok(())
}

fn inspect_network(buffer: &Buffer) -> Option<Carrier> {
    let info = buffer.network()?;
    let mut carrier = Carrier { engine: info.network.to_string(), ..Carrier::default() };
    if info.network != Network::Group {
        (carrier.provider, carrier.nic) = (Some(info.provider.clone()), Some(info.nic.clone()));
        carrier.gpu_direct = (buffer.backend() == Backend::Cuda).then_some(info.gpu_direct);
    }
    Some(carrier)
}
