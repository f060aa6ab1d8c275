//! Where things lie in a call across NVLink domains.

use std::mem::offset_of;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::Link;
use crate::backend::host::Host;
use crate::backend::host::tensors::{Tensors, row_bytes, scale_bytes};
use crate::kernel_args::{
    self, Call, Counter, DomainMap, InternodeState, Operation, Section, SendSlot,
};
use crate::network::Write;
use crate::protocol::call_header::HeaderCheck;
use crate::protocol::mailboxes::rows_offset;
use crate::protocol::routing::Router;
use crate::protocol::span::Span;
use crate::protocol::status::StatusBuffer;

const MAX_FRAMES: usize = kernel_args::MAX_FRAMES as usize;
const SLOTS_OFFSET: usize = kernel_args::FRAME_SLOTS_OFFSET as usize;

/// What comes back for a request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reply {
    /// Nothing, and only if the frame is needed again.
    Credit,
    /// A row for each token.
    Sums,
    /// The slots, each with a value in place of its weight.
    Values,
}

/// Where a source's tokens enter a domain.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Inlet {
    pub(super) forwarder: usize,
    pub(super) section: usize,
    /// Which of the source's forwarders there that is.
    choice: usize,
}

/// One rank's view of a call.
pub(super) struct Context<'a> {
    pub(super) host: &'a Host,
    pub(super) link: &'a Link,
    pub(super) region: Span<'a>,
    pub(super) own: &'a Tensors<'a>,
    pub(super) router: &'a Router<'a>,
    pub(super) status: &'a StatusBuffer,
    pub(super) call: &'a Call,
    pub(super) me: usize,
    pub(super) map: DomainMap,
    pub(super) check: HeaderCheck<'a>,
    pub(super) reply: Reply,

    /// Whether this rank's plan can be followed. Otherwise its requests are empty.
    pub(super) is_ready: bool,
    /// By domain: where this rank's requests go, unless all its ranks are masked.
    pub(super) outlets: Vec<Option<Inlet>>,
    /// By frame and domain: the bitmap of each request in flight.
    pub(super) sent: Vec<Vec<u32>>,

    // ---- These are known once the call is open ----
    /// Otherwise every message is still sent and awaited, but no tensor is touched.
    pub(super) moves: bool,
    /// By source. That of a masked one means nothing.
    pub(super) inlets: Vec<Inlet>,
    pub(super) sums_in_rank_order: Vec<bool>,
    /// From [`Router::first_rows`], if the call routes.
    pub(super) first_rows: Vec<Vec<u32>>,
}

impl<'a> Context<'a> {
    pub(super) fn new(
        host: &'a Host,
        link: &'a Link,
        region: Span<'a>,
        own: &'a Tensors<'a>,
        router: &'a Router<'a>,
        status: &'a StatusBuffer,
    ) -> Self {
        let (call, domains) = (own.call, own.call.internode.domains as usize);
        Self {
            host,
            link,
            region,
            own,
            router,
            status,
            call,
            me: call.rank as usize,
            map: own.window.at(call.internode.map as usize).get(0),
            check: own.header_check(status),
            reply: match call.operation {
                Operation::Route | Operation::Dispatch => Reply::Credit,
                Operation::Combine => Reply::Sums,
                Operation::CombineBackward | Operation::CombineWeights => Reply::Values,
            },
            is_ready: false,
            outlets: Vec::new(),
            sent: vec![vec![0; domains]; call.ring.chunks as usize],
            moves: false,
            inlets: vec![Inlet::default(); call.ranks as usize],
            sums_in_rank_order: vec![false; call.ranks as usize],
            first_rows: Vec::new(),
        }
    }

    // ---- Ranks ----

    /// The ranks that are not masked.
    pub(super) fn active(&self) -> impl Iterator<Item = usize> {
        self.check.membership.active.iter().copied()
    }

    /// Those of them that are in this rank's domain.
    pub(super) fn neighbours(&self) -> impl Iterator<Item = usize> {
        self.active().filter(|&rank| self.is_mapped(rank))
    }

    pub(super) fn domain_of(&self, rank: usize) -> usize {
        self.map.domain_of[rank].into()
    }

    pub(super) fn is_mapped(&self, rank: usize) -> bool {
        self.domain_of(rank) == self.domain_of(self.me)
    }

    /// The domain that a slot names, unless it names no rank or a masked one.
    pub(super) fn domain_of_slot(&self, slot: &SendSlot) -> Option<usize> {
        let rank = usize::from(slot.rank);
        let is_live = slot.flags != 0 && rank < self.inlets.len() && !self.own.is_masked(rank);
        is_live.then(|| self.domain_of(rank))
    }

    /// The first of a source's `forwarders` that is not masked.
    pub(super) fn choose(&self, forwarders: &[Section]) -> Option<Inlet> {
        let all = forwarders[..self.call.internode.forwarders as usize].iter().enumerate();
        all.map(|(choice, it)| Inlet {
            forwarder: it.rank.into(),
            section: it.index.into(),
            choice,
        })
        .find(|inlet| !self.own.is_masked(inlet.forwarder))
    }

    /// The other domains that this rank's requests go to.
    pub(super) fn remote_outlets(&self) -> impl Iterator<Item = (usize, Inlet)> {
        let all = self.outlets.iter().enumerate();
        all.filter_map(|(domain, &outlet)| Some((domain, outlet?)))
            .filter(|&(domain, _)| domain != self.domain_of(self.me))
    }

    // ---- Chunks ----

    pub(super) fn frames(&self) -> usize {
        self.call.ring.chunks as usize
    }

    fn tokens_of(&self, source: usize) -> usize {
        let header =
            if source == self.me { &self.call.header } else { &self.check.headers[source] };
        header.tokens as usize
    }

    /// A source without tokens still sends its opening, with an empty chunk.
    pub(super) fn chunks_of(&self, source: usize) -> usize {
        self.tokens_of(source).div_ceil(self.call.chunk_tokens as usize).max(1)
    }

    /// This rank's chunks that find their frames free.
    pub(super) fn first_chunks(&self) -> usize {
        self.chunks_of(self.me).min(self.frames())
    }

    /// Each token of a source's chunk: its position in the chunk, and its number in the call.
    pub(super) fn tokens_in(
        &self,
        source: usize,
        chunk: usize,
    ) -> impl Iterator<Item = (usize, usize)> + use<> {
        let size = self.call.chunk_tokens as usize;
        (chunk * size..self.tokens_of(source).min((chunk + 1) * size)).enumerate()
    }

    /// Whether a later chunk of that source needs this one's frame.
    pub(super) fn is_reused(&self, source: usize, chunk: usize) -> bool {
        chunk + self.frames() < self.chunks_of(source)
    }

    pub(super) fn is_reply_due(&self, source: usize, chunk: usize) -> bool {
        match self.reply {
            Reply::Credit => self.is_reused(source, chunk),
            Reply::Sums | Reply::Values => chunk < self.chunks_of(source),
        }
    }

    // ---- Mailboxes ----

    fn buffer(&self) -> usize {
        (self.check.epoch % u64::from(self.call.internode.buffers)) as usize
    }

    /// A source's mailbox in the window of its forwarder.
    pub(super) fn window_mailbox(&self, inlet: Inlet) -> Span<'a> {
        let layout = &self.call.internode;
        let all = self.own.window_of(inlet.forwarder).at(layout.mailboxes as usize);
        let index = self.buffer() * layout.sections as usize + inlet.section;
        all.row(index, layout.mailbox_bytes as usize)
    }

    /// The offset of that mailbox in the forwarder's region.
    pub(super) fn region_mailbox(&self, section: usize) -> usize {
        let layout = &self.call.internode;
        let index = self.buffer() * (layout.sections + layout.domains) as usize + section;
        layout.region_mailboxes as usize + index * layout.mailbox_bytes as usize
    }

    /// The offset in a source's region of its own end of the mailbox for `domain`.
    pub(super) fn source_mailbox(&self, domain: usize) -> usize {
        self.region_mailbox(self.call.internode.sections as usize + domain)
    }

    /// Where this rank writes its requests to `domain`, and finds the replies.
    pub(super) fn own_mailbox(&self, domain: usize) -> Span<'a> {
        match domain == self.domain_of(self.me) {
            true => self.window_mailbox(Inlet { forwarder: self.me, ..Inlet::default() }),
            false => self.region.at(self.source_mailbox(domain)),
        }
    }

    /// A chunk's frame in `mailbox`, which holds the tokens of that `bitmap`.
    pub(super) fn frame(&self, mailbox: Span<'a>, chunk: usize, bitmap: u32) -> Frame<'a> {
        let layout = &self.call.mailbox;
        let start =
            layout.opening_bytes as usize + chunk % self.frames() * layout.frame_bytes as usize;
        Frame { call: self.call, mailbox, is_first: chunk == 0, start, bitmap }
    }

    /// The same with the bitmap that it holds. That came over the network, and is cut to what a frame
    /// has room for.
    pub(super) fn read_frame(&self, mailbox: Span<'a>, chunk: usize) -> Frame<'a> {
        let frame = self.frame(mailbox, chunk, 0);
        let bitmap: u32 = mailbox.at(frame.start).get(0);
        Frame { bitmap: bitmap & u32::MAX >> (u32::BITS - self.call.chunk_tokens), ..frame }
    }

    /// Where a slot's addend lies in the window of its source's forwarder.
    pub(super) fn addend(&self, inlet: Inlet, chunk: usize, token: usize, slot: usize) -> Span<'a> {
        let (Call { ring, chunk_tokens, .. }, bytes) = (self.call, row_bytes(self.call));
        let frame = inlet.section * self.frames() + chunk % self.frames();
        let cells = self.own.window_of(inlet.forwarder).at(self.call.layout.ring as usize);
        let cell = cells.row(frame * *chunk_tokens as usize + token, ring.cell_bytes as usize);
        cell.row(slot, ring.row_pitch as usize).row(0, bytes)
    }

    // ---- Flags and counters ----

    /// An element of the member of `InternodeState` at `offset`, in the window of `rank`.
    pub(super) fn state(&self, rank: usize, offset: usize, index: usize) -> &'a AtomicU64 {
        self.own.word(rank, self.call.internode.state as usize + offset, index)
    }

    /// The value of a chunk's flags.
    pub(super) fn tag(&self, chunk: usize) -> u64 {
        self.check.epoch << kernel_args::CHUNK_BITS | (chunk as u64 + 1)
    }

    /// The flag that tells `rank` of a chunk of `source`.
    pub(super) fn forwarded_flag(&self, rank: usize, source: usize, chunk: usize) -> &'a AtomicU64 {
        let layout = &self.call.internode;
        let tables = self.buffer() * layout.forwarders as usize + self.inlets[source].choice;
        let index = (tables * self.inlets.len() + source) * MAX_FRAMES + chunk % self.frames();
        self.own.word(rank, layout.forwarded as usize, index)
    }

    /// Tells the ranks of this domain that a request lies in this rank's window.
    pub(super) fn signal_forwarded(&self, source: usize, chunk: usize) {
        for rank in self.neighbours() {
            self.forwarded_flag(rank, source, chunk).store(self.tag(chunk), Release);
        }
    }

    /// The flag by which `rank` tells a forwarder that it has served a chunk.
    pub(super) fn served_flag(&self, inlet: Inlet, chunk: usize, rank: usize) -> &'a AtomicU64 {
        let layout = &self.call.internode;
        let table = inlet.section * MAX_FRAMES + chunk % self.frames();
        let index = table * layout.members as usize + usize::from(self.map.member_of[rank]);
        self.own.word(inlet.forwarder, layout.served as usize, index)
    }

    /// `kind` is `COUNTER_REQUESTS` or `COUNTER_REPLIES`.
    fn counter(&self, kind: Counter, chunk: usize) -> usize {
        kind as usize + self.buffer() * MAX_FRAMES + chunk % self.frames()
    }

    /// Writes `bytes` of the first of two `mailboxes`, which is in this rank's region, to the second.
    pub(super) fn post(
        &self,
        peer: usize,
        (kind, chunk): (Counter, usize),
        mailboxes: [usize; 2],
        bytes: Range<usize>,
    ) {
        let [source, target] = mailboxes.map(|mailbox| mailbox + bytes.start);
        let counter = self.counter(kind, chunk);
        self.link.port.post(Write { peer, counter, source, target, bytes: bytes.len() });
    }

    /// Whether a chunk's message from `peer` has arrived. It says so once.
    pub(super) fn take_arrival(&self, peer: usize, kind: Counter, chunk: usize) -> bool {
        let counter = self.counter(kind, chunk);
        let index = peer * kernel_args::COUNTER_GAVE_UP as usize + counter;
        let taken = self.state(self.me, offset_of!(InternodeState, counted_before), index);
        let has_arrived = self.link.port.arrivals(peer, counter) > taken.load(Relaxed);
        taken.fetch_add(has_arrived.into(), Relaxed);
        has_arrived
    }

    /// Adds to one of the window's counters of bytes.
    pub(super) fn count_bytes(&self, counter: usize, bytes: usize) {
        self.own.own_word(counter, 0).fetch_add(bytes as u64, Relaxed);
    }
}

/// One chunk's part of a mailbox: see `MailboxLayout`. Tokens are numbered within the chunk, and ranges
/// count from the start of the mailbox.
#[derive(Clone, Copy)]
pub(super) struct Frame<'a> {
    call: &'a Call,
    mailbox: Span<'a>,
    is_first: bool,
    start: usize,
    pub(super) bitmap: u32,
}

impl<'a> Frame<'a> {
    pub(super) fn write_bitmap(&self) {
        self.mailbox.at(self.start).set(0, self.bitmap);
    }

    pub(super) fn has(&self, token: usize) -> bool {
        self.bitmap >> token & 1 != 0
    }

    pub(super) fn slots(&self, token: usize) -> Span<'a, SendSlot> {
        let all = self.mailbox.at(self.slot_bytes().start);
        all.row(self.position(token), self.call.plan.topk as usize)
    }

    pub(super) fn row(&self, token: usize) -> Span<'a> {
        self.cell(token).row(0, row_bytes(self.call))
    }

    /// In a combine's reply.
    pub(super) fn sum(&self, token: usize) -> Span<'a> {
        self.cell(token).row(0, self.call.addend_bytes())
    }

    pub(super) fn scales(&self, token: usize) -> Span<'a> {
        self.cell(token).at(self.call.ring.row_pitch as usize).row(0, scale_bytes(self.call))
    }

    pub(super) fn slot_bytes(&self) -> Range<usize> {
        let bytes = self.tokens() * self.call.plan.topk as usize * size_of::<SendSlot>();
        self.start + SLOTS_OFFSET..self.start + SLOTS_OFFSET + bytes
    }

    pub(super) fn row_bytes(&self) -> Range<usize> {
        let first = self.start + rows_offset(self.tokens(), self.call.plan.topk as usize);
        first..first + self.tokens() * self.call.mailbox.row_stride as usize
    }

    /// The first request brings the opening. A combine's rows travel with the reply instead.
    pub(super) fn request_bytes(&self) -> Range<usize> {
        let sums = self.call.operation == Operation::Combine;
        let last = if sums { self.slot_bytes() } else { self.row_bytes() };
        (if self.is_first { 0 } else { self.start })..last.end
    }

    fn cell(&self, token: usize) -> Span<'a> {
        let all = self.mailbox.slice(self.row_bytes());
        all.row(self.position(token), self.call.mailbox.row_stride as usize)
    }

    fn tokens(&self) -> usize {
        self.bitmap.count_ones() as usize
    }

    fn position(&self, token: usize) -> usize {
        (self.bitmap & ((1 << token) - 1)).count_ones() as usize
    }
}
