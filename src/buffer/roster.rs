//! Which ranks belong to a buffer, as one of them knows it. Only this file changes that knowledge.
//!
//! The masks are no part of it. They lie in the window, since kernels set them too.

use uuid::Uuid;

use crate::error::{Error, Result};
use crate::kernel_args::{CALLS_AT_START, Counters};

pub(super) struct Roster {
    rank: usize,
    /// Names this rank's memory. A new process has another, and so has one that has resumed.
    instance: Uuid,
    /// By rank, and `None` for one that this rank is not connected to.
    members: Vec<Option<Member>>,
    state: State,
}

#[derive(Clone, Copy)]
struct Member {
    instance: Uuid,
    /// Where this process sees its window, or 0 if that is in another NVLink domain.
    window: u64,
    /// Its memory must not be touched: see [`Buffer::mask_dead`](super::Buffer::mask_dead).
    is_dead: bool,
}

enum State {
    Running,
    /// The window has no memory.
    Suspended(Box<Saved>),
    /// A regroup has begun to change the window, and has not ended.
    Regrouping(Box<Saved>),
}

/// What must outlive the contents of a window.
#[derive(Clone, Copy)]
pub(super) struct Saved {
    pub(super) calls: u64,
    pub(super) counters: Counters,
}

impl Roster {
    /// It knows no rank yet, and is not running.
    pub(super) fn new(rank: usize, ranks: usize, instance: Uuid) -> Self {
        let saved = Saved { calls: CALLS_AT_START, counters: Counters::default() };
        Self { rank, instance, members: vec![None; ranks], state: State::Regrouping(saved.into()) }
    }

    pub(super) fn instance(&self) -> Uuid {
        self.instance
    }

    /// Whether this rank is connected to that very instance of `rank`.
    pub(super) fn knows(&self, rank: usize, instance: Uuid) -> bool {
        let is_known = self.members[rank].is_some_and(|member| member.instance == instance);
        is_known && matches!(self.state, State::Running)
    }

    /// The instance of `rank` that this rank was last connected to.
    pub(super) fn instance_of(&self, rank: usize) -> Option<Uuid> {
        self.members[rank].map(|member| member.instance)
    }

    /// As [`Member::window`], and 0 for a rank that is not connected.
    pub(super) fn window(&self, rank: usize) -> u64 {
        self.members[rank].map_or(0, |member| member.window)
    }

    /// Whether the rank is connected, and not known to have ended.
    pub(super) fn may_be_alive(&self, rank: usize) -> bool {
        self.members[rank].is_some_and(|member| !member.is_dead)
    }

    pub(super) fn connect(&mut self, rank: usize, instance: Uuid, window: u64) {
        self.members[rank] = Some(Member { instance, window, is_dead: false });
    }

    pub(super) fn set_dead(&mut self, rank: usize, is_dead: bool) {
        self.members[rank].iter_mut().for_each(|member| member.is_dead = is_dead);
    }

    pub(super) fn forget(&mut self, rank: usize) {
        debug_assert_ne!(rank, self.rank);
        self.members[rank] = None;
    }

    pub(super) fn is_suspended(&self) -> bool {
        matches!(self.state, State::Suspended(_))
    }

    /// `None` while the window itself holds it.
    pub(super) fn saved(&self) -> Option<&Saved> {
        match &self.state {
            State::Running => None,
            State::Suspended(saved) | State::Regrouping(saved) => Some(saved),
        }
    }

    pub(super) fn suspend(&mut self, saved: Saved) {
        self.members.iter_mut().flatten().for_each(|member| member.window = 0);
        (self.state, self.instance) = (State::Suspended(saved.into()), Uuid::new_v4());
    }

    pub(super) fn begin_regroup(&mut self, saved: Saved) {
        self.state = State::Regrouping(saved.into());
    }

    pub(super) fn run(&mut self) {
        self.state = State::Running;
    }

    pub(super) fn check_running(&self) -> Result<()> {
        match self.state {
            State::Running => Ok(()),
            State::Suspended(_) => {
                Err(Error::invalid("the buffer is suspended", "resume it first"))
            }
            State::Regrouping(_) => Err(Error::invalid(
                "the buffer's last regroup failed half-way",
                "regroup again, or create a new buffer",
            )),
        }
    }
}
