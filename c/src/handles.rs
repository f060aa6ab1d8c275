//! What handles stand for.
//!
//! A handle is a number in the form of a pointer. None is given out twice, so a stale one, or one of
//! another kind or buffer, is always found out.

use std::collections::BTreeMap;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ferro_ep::{Balancer, Buffer, Pending, Plan, Region, Tensor};

use crate::status::{FERRO_EP_ERROR_INTERNAL, Failure, Result, ferro_ep_status, guarded, invalid};

/// One rank's end of an expert group.
pub struct ferro_ep_buffer(());
/// Where every row of one routing goes.
pub struct ferro_ep_plan(());
/// A split call between its two phases.
pub struct ferro_ep_pending(());
/// Memory of the caller's that all ranks can see.
pub struct ferro_ep_region(());
/// The working memory for choosing replicas.
pub struct ferro_ep_balancer(());

pub(crate) struct Table<T> {
    noun: &'static str,
    items: BTreeMap<usize, T>,
}

impl<T> Table<T> {
    const fn new(noun: &'static str) -> Self {
        Self { noun, items: BTreeMap::new() }
    }

    pub(crate) fn insert<H>(&mut self, item: T) -> *mut H {
        static NEXT: AtomicUsize = AtomicUsize::new(1);
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        self.items.insert(number, item);
        ptr::without_provenance_mut(number)
    }

    pub(crate) fn get<H>(&mut self, handle: *mut H) -> Result<&mut T> {
        let noun = self.noun;
        self.items.get_mut(&handle.addr()).ok_or_else(|| stale(noun))
    }

    pub(crate) fn remove<H>(&mut self, handle: *mut H) -> Result<T> {
        self.items.remove(&handle.addr()).ok_or_else(|| stale(self.noun))
    }

    pub(crate) fn values(&self) -> impl Iterator<Item = &T> {
        self.items.values()
    }

    pub(crate) fn clear(&mut self) {
        self.items.clear();
    }
}

fn stale(noun: &str) -> Failure {
    invalid(format!("the {noun} is null, has ended, or is another's"), "pass a live handle")
}

/// A buffer with all that it has handed out.
pub(crate) struct Open {
    /// With the handle of each one's plan.
    pub(crate) pending: Table<(Pending<'static>, usize)>,
    pub(crate) plans: Table<Plan>,
    pub(crate) balancers: Table<Balancer>,
    pub(crate) regions: Table<Region>,
    /// By address.
    pub(crate) allocations: BTreeMap<u64, Tensor>,
    pub(crate) buffer: Buffer,
}

static BUFFERS: Mutex<Table<Arc<Mutex<Option<Open>>>>> = Mutex::new(Table::new("buffer"));

fn even_if_poisoned<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn open(buffer: Buffer) -> *mut ferro_ep_buffer {
    let open = Open {
        pending: Table::new("pending call"),
        plans: Table::new("plan"),
        balancers: Table::new("balancer"),
        regions: Table::new("region"),
        allocations: BTreeMap::new(),
        buffer,
    };
    even_if_poisoned(&BUFFERS).insert(Arc::new(Mutex::new(Some(open))))
}

/// Ends the handle, once no other thread is in a call on it.
pub(crate) fn take(handle: *mut ferro_ep_buffer) -> Result<Buffer> {
    let shared = even_if_poisoned(&BUFFERS).remove(handle)?;
    let open = even_if_poisoned(&shared).take();
    open.map(|open| open.buffer).ok_or_else(|| stale("buffer"))
}

/// Runs the body of an exported function, with a buffer to itself.
pub(crate) fn with_buffer(
    handle: *mut ferro_ep_buffer,
    body: impl FnOnce(&mut Open) -> Result,
) -> ferro_ep_status {
    guarded(|| {
        let shared = even_if_poisoned(&BUFFERS).get(handle)?.clone();
        let mut open = shared.lock().map_err(|_| {
            Failure::new(FERRO_EP_ERROR_INTERNAL, "an earlier call has met a bug; close the buffer")
        })?;
        body(open.as_mut().ok_or_else(|| stale("buffer"))?)
    })
}
