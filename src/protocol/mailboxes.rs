//! Sizes and offsets across NVLink domains: of the window, of the network's region, and of the
//! frames that one call cuts a mailbox into. They are equal on all ranks.

#[cfg(test)]
mod tests;

use super::domains::Domains;
use super::layout::{Cursor, LINE, Window, bins, widest_token};
use crate::api::config::{Config, Mode};
use crate::kernel_args::{
    self, Call, DomainMap, Entered, InternodeLayout, InternodeState, MailboxLayout, Opening,
    Operation, SendSlot, WindowLayout, WindowState,
};

/// For the window and the region together.
const MAX_STAGING_BYTES: usize = 496 << 20;
/// In throughput mode, what one source keeps in flight to one domain: 80 µs of a 400 Gbit/s
/// link. More would slow TCP down, whose copies then miss the CPU's caches.
const THROUGHPUT_MAILBOX_BYTES: usize = 4 << 20;
/// The same for combine, in tokens. It is less, since a forwarder keeps top-k addends for each.
const THROUGHPUT_RING_TOKENS: usize = 256;
/// A batch that does not fit a mailbox travels in about so many chunks at once.
const CHUNKS_IN_FLIGHT: usize = 4;
const MAX_FRAMES: usize = kernel_args::MAX_FRAMES as usize;
const MAX_FRAME_TOKENS: usize = kernel_args::MAX_FRAME_TOKENS as usize;

/// The memory of a buffer whose calls drive a network proxy.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mailboxes {
    pub(crate) layout: InternodeLayout,
    /// It takes the place of the window for one domain.
    pub(crate) window: Window,
    pub(crate) region_bytes: usize,
    ring_bytes: usize,
    pub(crate) max_tokens: usize,
}

/// The bytes of one mailbox, and of one section's part of the ring of addends.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Sizes {
    mailbox: usize,
    ring: usize,
}

impl Mailboxes {
    /// `window` is the one for a single domain. The new one takes at most `window_limit` bytes,
    /// unless even the smallest needs more.
    pub(crate) fn new(
        config: &Config,
        window: &Window,
        domains: &Domains,
        window_limit: usize,
    ) -> Self {
        let attempt = |forwarders: usize| {
            let sections = domains.most_sections(forwarders);
            let of = |sizes| Self::of(config, window, domains, forwarders, sections, sizes);
            let least = Sizes::least(config, domains.ranks());
            let (wanted, smallest) =
                (Sizes::wanted(config, window.mode, domains, sections), of(least));
            let in_window = smallest.layout.buffers as usize * sections;
            let in_all = in_window + smallest.mailboxes_in_region();
            let spare_in_all = MAX_STAGING_BYTES.saturating_sub(smallest.staging_bytes());
            let spare_in_window = window_limit.saturating_sub(smallest.window.bytes);
            let sizes = (wanted.cut(least, spare_in_all, in_all, sections)).cut(
                least,
                spare_in_window,
                in_window,
                sections,
            );
            (of(sizes), sizes == wanted && spare_in_all > 0 && spare_in_window > 0)
        };
        // Forwarders in reserve are given up before speed is, but for one.
        let most = domains.most_members().min(kernel_args::MAX_FORWARDERS as usize);
        let with_more = (3..=most).rev().map(attempt).find(|&(_, fits)| fits);
        with_more.unwrap_or_else(|| attempt(most.min(2))).0
    }

    fn of(
        config: &Config,
        window: &Window,
        domains: &Domains,
        forwarders: usize,
        sections: usize,
        sizes: Sizes,
    ) -> Self {
        let buffers =
            if window.mode == Mode::Latency { kernel_args::LL_BUFFERS as usize } else { 2 };
        let (ranks, members) = (domains.ranks(), domains.most_members());
        let mut region = Cursor(0);
        region.take::<Entered>(Config::MAX_RANKS);
        let mut cursor = Cursor(0);
        cursor.take::<WindowState>(1);
        // The flags and tables take a few MiB at most, so these offsets fit a u32.
        let layout = InternodeLayout {
            map: cursor.take::<DomainMap>(1) as u32,
            state: cursor.take::<InternodeState>(1) as u32,
            forwarded: cursor.take::<u64>(buffers * forwarders * ranks * MAX_FRAMES) as u32,
            served: cursor.take::<u64>(sections * MAX_FRAMES * members) as u32,
            mailboxes: cursor.take::<u8>(buffers * sections * sizes.mailbox) as u32,
            region_mailboxes: region
                .take::<u8>(buffers * (sections + domains.count()) * sizes.mailbox)
                as u32,
            mailbox_bytes: sizes.mailbox as u32,
            buffers: buffers as u32,
            domains: domains.count() as u32,
            forwarders: forwarders as u32,
            sections: sections as u32,
            members: members as u32,
        };
        let bins = bins(kernel_args::MAX_EXPERTS as usize, ranks);
        let mut window = *window;
        window.offsets = WindowLayout {
            ring: cursor.take::<u8>(sections * sizes.ring),
            part_counts: cursor.take::<u32>(kernel_args::MAX_ROUTE_BLOCKS as usize * bins),
            end: cursor.0 as u64,
            ..WindowLayout::default()
        };
        (window.flag_bytes, window.bytes) = (layout.mailboxes as usize, cursor.0);
        let (ring_bytes, max_tokens) = (sizes.ring, config.max_tokens);
        Self { layout, window, region_bytes: region.0, ring_bytes, max_tokens }
    }

    fn mailboxes_in_region(&self) -> usize {
        (self.layout.buffers * (self.layout.sections + self.layout.domains)) as usize
    }

    /// The bytes at the window's `ring`.
    pub(crate) fn all_rings_bytes(&self) -> usize {
        self.layout.sections as usize * self.ring_bytes
    }

    pub(crate) fn staging_bytes(&self) -> usize {
        self.window.bytes + self.region_bytes
    }

    /// Cuts the mailboxes into frames for `call`. Ranks that agree on the call get the same ones.
    pub(crate) fn frame(&self, call: &mut Call) {
        let (topk, cell_bytes) = (call.plan.topk as usize, call.ring.cell_bytes as usize);
        let bins = bins(call.plan.experts as usize, call.ranks as usize);
        let opening = opening_bytes(if call.routes() { bins } else { 0 });
        let (row_stride, ring_tokens) = match call.operation {
            Operation::Dispatch | Operation::CombineBackward => (cell_bytes, usize::MAX),
            Operation::Combine => {
                (call.addend_bytes().next_multiple_of(LINE), self.ring_bytes / cell_bytes)
            }
            Operation::Route | Operation::CombineWeights => (0, usize::MAX),
        };
        let room = self.layout.mailbox_bytes as usize - opening;
        let frames_that_fit = |tokens: usize| {
            (room / frame_bytes(tokens, topk, row_stride)).min(ring_tokens / tokens).min(MAX_FRAMES)
        };
        let (mut tokens, batch) = (largest_chunk(self.max_tokens), self.max_tokens.max(1));
        if frames_that_fit(tokens) * tokens < batch {
            let fitting = (room / (topk * size_of::<SendSlot>() + row_stride)).min(ring_tokens);
            tokens = (fitting / CHUNKS_IN_FLIGHT).clamp(1, tokens);
        }
        call.internode = self.layout;
        call.chunk_tokens = tokens as u32;
        call.ring.chunks = frames_that_fit(tokens).min(batch.div_ceil(tokens)) as u32;
        call.mailbox = MailboxLayout {
            opening_bytes: opening as u32,
            frame_bytes: frame_bytes(tokens, topk, row_stride) as u32,
            row_stride: row_stride as u32,
        };
    }

    /// Whether any rank's batch has a frame for each chunk, in a call that has been framed.
    pub(crate) fn hold_a_batch(&self, call: &Call) -> bool {
        self.max_tokens <= (call.ring.chunks * call.chunk_tokens) as usize
    }
}

impl Sizes {
    /// For one token of the widest call.
    fn least(config: &Config, ranks: usize) -> Self {
        let frame = frame_bytes(1, config.max_topk, widest_token(config));
        Self {
            mailbox: opening_bytes(bins(kernel_args::MAX_EXPERTS as usize, ranks)) + frame,
            ring: config.max_topk * (4 * config.max_hidden).next_multiple_of(LINE),
        }
    }

    /// For BF16 rows at full speed.
    fn wanted(config: &Config, mode: Mode, domains: &Domains, sections: usize) -> Self {
        let pitch = (2 * config.max_hidden).next_multiple_of(LINE);
        let tokens = largest_chunk(config.max_tokens);
        // The narrowest FP8 row and its scales take a line each.
        let frame = frame_bytes(tokens, config.max_topk, pitch.max(2 * LINE));
        let batch = config.max_tokens.div_ceil(tokens).min(MAX_FRAMES);
        let (frame_bytes, ring_tokens) = match mode {
            Mode::Latency => (batch * frame, batch * tokens),
            Mode::Throughput => (
                (batch * frame).min(THROUGHPUT_MAILBOX_BYTES),
                (batch * tokens).min(THROUGHPUT_RING_TOKENS),
            ),
        };
        let opening = opening_bytes(bins(kernel_args::MAX_EXPERTS as usize, domains.ranks()));
        let (mailbox, ring) = match config.ring_bytes {
            Some(bytes) => ((opening + frame_bytes).min(bytes), bytes / sections),
            None => (opening + frame_bytes, ring_tokens * config.max_topk * pitch),
        };
        let least = Self::least(config, domains.ranks());
        Self {
            mailbox: whole_lines(mailbox).max(least.mailbox),
            ring: whole_lines(ring).max(least.ring),
        }
    }

    /// Shrinks towards `least`, until so many mailboxes and sections take at most `spare` bytes more
    /// than they would there. The ring goes first, down to a quarter of those bytes: a dispatch's
    /// send phase waits for nobody only if its mailbox holds the batch.
    fn cut(self, least: Self, spare: usize, mailboxes: usize, sections: usize) -> Self {
        let (mailbox, ring) = (self.mailbox - least.mailbox, self.ring - least.ring);
        let for_ring = spare.saturating_sub(mailboxes * mailbox).max(spare / 4);
        let ring = ring.min(whole_lines(for_ring / sections));
        let mailbox = mailbox.min(whole_lines((spare - sections * ring) / mailboxes));
        Self { mailbox: least.mailbox + mailbox, ring: least.ring + ring }
    }
}

fn whole_lines(bytes: usize) -> usize {
    bytes / LINE * LINE
}

fn largest_chunk(max_tokens: usize) -> usize {
    max_tokens.clamp(1, MAX_FRAME_TOKENS)
}

fn opening_bytes(bins: usize) -> usize {
    (size_of::<Opening>() + bins * size_of::<u32>()).next_multiple_of(LINE)
}

/// Where the rows start in a frame of so many tokens.
pub(crate) fn rows_offset(tokens: usize, topk: usize) -> usize {
    let slots = tokens * topk * size_of::<SendSlot>();
    (kernel_args::FRAME_SLOTS_OFFSET as usize + slots).next_multiple_of(LINE)
}

fn frame_bytes(tokens: usize, topk: usize, row_stride: usize) -> usize {
    rows_offset(tokens, topk) + tokens * row_stride
}
