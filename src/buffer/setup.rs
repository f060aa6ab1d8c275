//! Creating and closing a buffer. Every stage ends with one verdict for all ranks.

use std::mem::offset_of;
use std::sync::atomic::{AtomicU64, Ordering};

use super::Buffer;
use super::submit::Halves;
use crate::abi;
use crate::config::{Backend, Config, Mode};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::group::{Bootstrap, Identity, agree, compare, gather};
use crate::layout::Window;
use crate::memory::{Device, HeapOptions, Location, SymmetricHeap};
use crate::network::{Domains, Network};
use crate::report::Mailbox;

/// The heap rounds each allocation up to this.
const HEAP_ALIGNMENT: usize = 512;

impl Buffer {
    /// Creates the buffer and its symmetric heap, and loads every kernel.
    pub fn new(group: &dyn Bootstrap, config: &Config) -> Result<Self> {
        compare(group, config.common_fields())?;
        let window = Window::new(config, group.size())?;
        let hosts = gather(group, "find the hosts", Identity::current().map(|own| own.host))?;
        let (earlier, own) = (&hosts[..group.rank()], &hosts[group.rank()]);
        let place = earlier.iter().filter(|theirs| *theirs == own).count();
        let location = agree(group, "choose a device", choose_location(config, place))?;

        let options = HeapOptions {
            bytes: window.bytes.next_multiple_of(HEAP_ALIGNMENT).saturating_add(config.heap_bytes),
            handle: config.handle,
            topology: config.topology,
            timeout: config.timeout,
            ..HeapOptions::default()
        };
        compare(group, vec![("backend", backend_of(&location).to_string())])?;
        Self::over(group, config, window, SymmetricHeap::new(group, &location, &options)?)
    }

    /// Creates the buffer on an existing heap, which may lie in the caller's own memory. The heap
    /// decides the backend, device, handle kind and size, whatever `config` says.
    pub fn with_heap(group: &dyn Bootstrap, config: &Config, heap: SymmetricHeap) -> Result<Self> {
        compare(group, config.common_fields())?;
        let same_ranks = (heap.rank(), heap.size()) == (group.rank(), group.size());
        let window = Window::new(config, group.size()).and_then(|window| {
            same_ranks.then_some(window).ok_or_else(|| {
                Error::invalid("the heap has other ranks", "use the group that created it")
            })
        });
        Self::over(group, config, agree(group, "check the heap", window)?, heap)
    }

    fn over(
        group: &dyn Bootstrap,
        config: &Config,
        mut layout: Window,
        heap: SymmetricHeap,
    ) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);

        let device = match heap.location() {
            Location::Cuda(device) => Ok(device.uuid().to_string()),
            Location::Host => Identity::current().map(|own| own.host.0),
        };
        let window = agree(group, "reserve the staging memory", heap.alloc(layout.bytes))?;
        let lowest =
            (0..heap.size()).find(|&rank| heap.base(rank).is_some()).unwrap_or(heap.rank());
        let own = device.map(|device| (window.offset(), device, config.sms, lowest));
        let peers = gather(group, "exchange windows", own)?;
        let domains =
            Domains::new(heap.rank(), &peers.iter().map(|peer| peer.3).collect::<Vec<_>>());
        let mut transport = None;
        if domains.count() > 1 {
            transport = Some(agree(group, "connect the memory domains", group.transport())?);
            layout.mode = Mode::Throughput;
        }
        let neighbours = peers.iter().filter(|(_, theirs, ..)| *theirs == peers[group.rank()].1);
        let budgets: Vec<_> = neighbours.map(|&(_, _, sms, _)| sms).collect();

        let prepared = (|| {
            let bases: Vec<_> = (0..heap.size()).map(|rank| heap.base(rank).unwrap_or(0)).collect();
            let windows: Vec<_> =
                domains.own().iter().map(|&rank| bases[rank] + peers[rank].0 as u64).collect();
            let mut engine = Engine::new(heap.location(), config, &budgets)?;
            let network = transport.map(|transport| {
                Network::new(transport, domains.clone(), config, heap.location(), &mut engine)
            });
            let mut buffer = Self {
                network: network.transpose()?,
                engine,
                domains,
                id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
                config: config.clone(),
                layout,
                mailbox: Mailbox::new(heap.location())?,
                regions: (1..abi::MAX_REGIONS).map(|_| None).collect(),
                window,
                windows: windows.clone(),
                heap,
                ranks_on_device: budgets.len(),
                halves: Halves::default(),
                most_local_experts: 0,
            };
            // SAFETY: the flags lead the window, which no peer touches before the verdict below.
            unsafe {
                buffer.engine.zero(buffer.window.address(), layout.flag_bytes)?;
                buffer.write_header(offset_of!(abi::WindowHeader, directory.windows), &windows)?;
                let calls = offset_of!(abi::WindowHeader, control.completed_calls);
                buffer.write_header(calls, &[abi::CALLS_AT_START])?;
            }
            buffer.publish_region(0, bases)?;
            Ok(buffer)
        })();
        agree(group, "prepare the buffer", prepared)
    }

    /// Waits for all ranks' calls, then releases the memory in an order that is safe for every
    /// handle kind. Returns the first error, one that a call left unreported included.
    pub fn close(mut self, group: &dyn Bootstrap) -> Result<()> {
        self.quiesce(group)?;
        let notice = if self.check_not_spent().is_ok() { self.poll() } else { Ok(()) };
        self.network.iter_mut().for_each(Network::close);
        let Self { engine, network, regions, window, heap, .. } = self;
        drop((engine, network, window));
        let mut outcome = notice;
        for registration in regions.into_iter().flatten() {
            outcome = outcome.and(registration.close(group));
        }
        outcome.and(heap.close(group))
    }
}

/// `place` is this rank's position among the ranks of its host.
fn choose_location(config: &Config, place: usize) -> Result<Location> {
    if config.backend == Some(Backend::Host) {
        return Ok(Location::Host);
    }
    match Device::count()? {
        0 if config.backend.is_none() && config.device.is_none() => Ok(Location::Host),
        0 => Err(Error::invalid(
            "the CUDA backend needs a GPU, and none is visible",
            "check the NVIDIA driver and CUDA_VISIBLE_DEVICES, or use the host backend",
        )),
        count => Device::open(config.device.unwrap_or(place % count)).map(Location::Cuda),
    }
}

fn backend_of(location: &Location) -> Backend {
    match location {
        Location::Cuda(_) => Backend::Cuda,
        Location::Host => Backend::Host,
    }
}
