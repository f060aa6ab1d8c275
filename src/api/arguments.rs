//! The arguments of dispatch and combine.

use crate::api::tracking::{Argument, TrackedSlice};
use crate::api::view::{DType, View, ViewMut};
use crate::kernel_args;

/// A router's choice for this rank's tokens.
#[derive(Clone, Copy, Debug)]
pub struct Routing<'a> {
    pub(crate) topk_idx: View<'a>,
    pub(crate) weights: Option<View<'a>>,
}

impl<'a> Routing<'a> {
    /// `topk_idx` is `[tokens, topk]`, i32 or i64, with -1 for no expert. An id may repeat in a
    /// token: each slot counts. Every weight is 1.
    pub fn new(topk_idx: View<'a>) -> Self {
        Self { topk_idx, weights: None }
    }

    /// Adds f32 `[tokens, topk]` weights. Those of slots without an expert are never used.
    #[must_use]
    pub fn weights(self, weights: View<'a>) -> Self {
        Self { weights: Some(weights), ..self }
    }
}

/// What dispatch quantizes to, and how it stores the scales.
///
/// The first three are FP8 with a scale for each block of 128 channels. With
/// `a = max(1e-4, largest magnitude that is not NaN)`, values are multiplied as below in f32,
/// then cast to e4m3, to nearest and saturating. A NaN stays one (`0x7f`). An infinity makes
/// its block's scale infinite and its multiplier 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ScaleFormat {
    /// f32 `[rows, blocks]` holding `a * (1 / 448)`. Values are multiplied by `448 / a`.
    F32,
    /// f32 `[rows, blocks]` holding that scale rounded up to a power of two. Values are
    /// multiplied by its reciprocal.
    PowerOfTwo,
    /// i32 `[rows, ceil(blocks / 4)]` holding the biased exponents of four such powers, lowest
    /// byte first, and 0 in spare bytes.
    Ue8m0,
    /// MXFP8: e4m3 values, and u8 `[rows, blocks]` for blocks of 32 channels. A scale is the biased
    /// exponent of the least power of two that is not below the block's largest magnitude over 448.
    ///
    /// Special blocks are as in torchao's `RCEIL` mode. One with exponent 0 becomes zeros, one with
    /// an infinity has exponent 254, and one with a NaN has 255 and is all NaN.
    Mxfp8,
    /// NVFP4: e2m1 values, two to a byte with the first in the low half, and u8 `[rows, blocks]` for
    /// blocks of 16 channels. A row has a multiple of 32 channels.
    ///
    /// With `t` as 1 over the [global scale](Input::global_scale) and `a` as the block's largest
    /// magnitude, a scale is `s = a / 6 / t`, held between 2^-6 and 448 and cast to e4m3. Values
    /// are multiplied by `1 / t / s`. A NaN makes its block's scale NaN.
    Nvfp4,
}

impl ScaleFormat {
    /// The type and the number of the scales of a row of `hidden` channels.
    pub fn layout(self, hidden: usize) -> (DType, usize) {
        let blocks = hidden.div_ceil(kernel_args::FP8_BLOCK as usize);
        match self {
            Self::F32 | Self::PowerOfTwo => (DType::F32, blocks),
            Self::Ue8m0 => (DType::I32, blocks.div_ceil(4)),
            Self::Mxfp8 => (DType::U8, hidden.div_ceil(kernel_args::MXFP8_BLOCK as usize)),
            Self::Nvfp4 => (DType::U8, hidden.div_ceil(kernel_args::NVFP4_BLOCK as usize)),
        }
    }

    /// The bytes of a quantized row of `hidden` channels, without its scales.
    pub fn row_bytes(self, hidden: usize) -> usize {
        if self == Self::Nvfp4 { hidden.div_ceil(2) } else { hidden }
    }
}

/// The tokens that dispatch sends. A plain [`View`] of any type converts into it.
///
/// Rows are contiguous, start on 16 bytes, and are a multiple of 16 bytes long.
#[derive(Clone, Copy, Debug)]
pub struct Input<'a> {
    pub(crate) data: View<'a>,
    pub(crate) scales: Option<View<'a>>,
    pub(crate) quantize: Option<ScaleFormat>,
    pub(crate) global_scale: Option<View<'a>>,
}

impl<'a> Input<'a> {
    /// Rows move in vectors of this many bytes.
    pub const ROW_ALIGNMENT: usize = 16;

    /// Rows with `[tokens, any]` scales of any strides. Both arrive bit for bit.
    pub fn scaled(data: View<'a>, scales: View<'a>) -> Self {
        Self { scales: Some(scales), ..data.into() }
    }

    /// Float rows that dispatch quantizes. The output takes u8 rows, and scales.
    pub fn quantized(data: View<'a>, format: ScaleFormat) -> Self {
        Self { quantize: Some(format), ..data.into() }
    }

    /// Gives [`ScaleFormat::Nvfp4`] its f32 `[1, 1]` global scale, which is usually `448 * 6` over
    /// the largest magnitude that is expected. The default is 1. It does not travel with the rows.
    #[must_use]
    pub fn global_scale(self, scale: View<'a>) -> Self {
        Self { global_scale: Some(scale), ..self }
    }
}

impl<'a> From<View<'a>> for Input<'a> {
    fn from(data: View<'a>) -> Self {
        Self { data, scales: None, quantize: None, global_scale: None }
    }
}

/// Where dispatch puts the rows that this rank receives. A plain [`ViewMut`] converts into it.
#[derive(Debug)]
pub struct Output<'a> {
    pub(crate) data: ViewMut<'a>,
    pub(crate) scales: Option<ViewMut<'a>>,
    pub(crate) scale_order: ScaleOrder,
}

/// How an output's scales lie in their tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ScaleOrder {
    Strided,
    ByExpert,
    Tiled,
}

impl<'a> Output<'a> {
    /// The rows of a tile of [scales](Self::scaled_in_tiles).
    pub const TILE_ROWS: usize = kernel_args::SCALE_TILE_ROWS as usize;

    /// Rows, and scales of any strides.
    pub fn scaled(data: ViewMut<'a>, scales: ViewMut<'a>) -> Self {
        Self { scales: Some(scales), ..data.into() }
    }

    /// Rows, and scales that are column-major within each expert, as masked grouped GEMMs take
    /// them: contiguous `[local experts * scales a row, capacity]`. The plan must have an
    /// [`expert_capacity`](crate::PlanSpec::expert_capacity).
    pub fn scaled_by_expert(data: ViewMut<'a>, scales: ViewMut<'a>) -> Self {
        Self { scale_order: ScaleOrder::ByExpert, ..Self::scaled(data, scales) }
    }

    /// Rows, and one-byte scales in the tiles of 128 rows and 4 columns that cuBLAS and CUTLASS take
    /// for MXFP8 and NVFP4. Tiles are in row-major order, and row `r` of one starts at its byte
    /// `r % 32 * 16 + r / 32 * 4`.
    ///
    /// `scales` is contiguous `[rows, a multiple of 4]`, with the rows rounded up to whole tiles.
    /// With an [`expert_capacity`](crate::PlanSpec::expert_capacity), each expert's are.
    #[doc(alias = "swizzle")]
    pub fn scaled_in_tiles(data: ViewMut<'a>, scales: ViewMut<'a>) -> Self {
        Self { scale_order: ScaleOrder::Tiled, ..Self::scaled(data, scales) }
    }
}

impl<'a> From<ViewMut<'a>> for Output<'a> {
    fn from(data: ViewMut<'a>) -> Self {
        Self { data, scales: None, scale_order: ScaleOrder::Strided }
    }
}

/// The rows that combine sums, and how. A plain [`View`] converts into an unweighted sum.
///
/// A token's sum starts at +0 in f32, takes the biases, then takes its addends by fused
/// multiply-add in slot order, and is rounded to nearest. The slots of a token that name one rank
/// make one addend, which is added at the last of them:
///
/// | Layout | Addend |
/// |---|---|
/// | compact | that rank's row |
/// | expert-major, one slot | its weight times its row |
/// | expert-major, several slots | their own such sum, rounded to the rows' type, times 1 |
/// | expert-major, [`unsummed`](Self::unsummed) | none: each slot is an addend |
///
/// A NaN result has all bits but the sign set.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Sum<'a> {
    pub(crate) rows: View<'a>,
    pub(crate) weighted: bool,
    pub(crate) weights: Option<View<'a>>,
    pub(crate) topk_idx: Option<View<'a>>,
    pub(crate) unsummed: bool,
    pub(crate) in_rank_order: bool,
    pub(crate) biases: [Option<View<'a>>; 2],
    pub(crate) has_too_many_biases: bool,
    pub(crate) as_fp8: bool,
    pub(crate) row_counters: Option<RowCounters<'a>>,
}

/// The arguments of [`Sum::when_produced`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct RowCounters<'a> {
    pub(crate) counters: View<'a>,
    pub(crate) block_rows: usize,
    pub(crate) threshold: u32,
}

impl<'a> Sum<'a> {
    /// The unweighted sum of `rows`: bf16, f16 or f32, in the plan's layout.
    pub fn new(rows: View<'a>) -> Self {
        Self {
            rows,
            weighted: false,
            weights: None,
            topk_idx: None,
            unsummed: false,
            in_rank_order: false,
            biases: [None; 2],
            has_too_many_biases: false,
            as_fp8: false,
            row_counters: None,
        }
    }

    /// Applies the weights that the plan was routed with. Expert-major only.
    pub fn weighted(self) -> Self {
        Self { weighted: true, ..self }
    }

    /// Applies these f32 `[tokens, topk]` weights. Expert-major only. The experts' ranks do not
    /// have them, so the rows travel [`unsummed`](Self::unsummed).
    pub fn weights(self, weights: View<'a>) -> Self {
        Self { weighted: true, weights: Some(weights), unsummed: true, ..self }
    }

    /// Follows the ids as they are now, as DeepEP's low-latency combine does. A slot whose id has
    /// become negative adds nothing, whatever its row holds. One that names another expert than it
    /// was routed to has no row, and makes the sum NaN. Only with [`weights`](Self::weights).
    #[doc(hidden)]
    pub fn topk_idx(self, topk_idx: View<'a>) -> Self {
        Self { topk_idx: Some(topk_idx), ..self }
    }

    /// Sends every expert's row, so that the result is rounded once, for more link traffic.
    #[doc(alias = "allow_multiple_reduction")]
    pub fn unsummed(self) -> Self {
        Self { unsummed: true, ..self }
    }

    /// Takes the addends by ascending rank rather than by slot, as DeepEP V1 does. Compact only.
    pub fn in_rank_order(self) -> Self {
        Self { in_rank_order: true, ..self }
    }

    /// Sends the addends as FP8, which halves their bytes and **changes the result**. The rows are
    /// bf16 or f16, with a multiple of 16 channels.
    ///
    /// Each addend, this rank's own too, is quantized from f32 as [`ScaleFormat::F32`] says, and
    /// multiplied by its scale again before it is weighted. That moves a value by at most 1/16 of
    /// itself or `a / 458752`, whichever is more. Across NVLink domains it is done to each domain's
    /// sum instead. A block that holds an infinity becomes NaN.
    pub fn as_fp8(self) -> Self {
        Self { as_fp8: true, ..self }
    }

    /// Lets the call begin while another stream or thread still writes the rows. A row is read once
    /// the counter of its block of `block_rows` rows has reached `threshold`. The producer raises
    /// the counters with release semantics, and the caller zeroes them before both start.
    ///
    /// `counters` is i32 `[local experts, blocks]` if the plan has an
    /// [`expert_capacity`](crate::PlanSpec::expert_capacity), and else `[1, blocks]`. Only blocks
    /// that hold a token are awaited. One that misses the deadline poisons the buffer.
    ///
    /// In the low-latency protocol within one NVLink domain, rows leave as their counters arrive.
    /// Elsewhere the call first waits for all of them, and on a GPU warns once. The producer must
    /// be able to run beside the buffer's [SMs](crate::Buffer::set_sms).
    #[doc(alias("comp_signal", "overlap"))]
    pub fn when_produced(self, counters: View<'a>, block_rows: usize, threshold: u32) -> Self {
        Self { row_counters: Some(RowCounters { counters, block_rows, threshold }), ..self }
    }

    /// Adds a tensor of the output's shape and type. A sum takes two at most.
    pub fn bias(mut self, bias: View<'a>) -> Self {
        match self.biases.iter_mut().find(|held| held.is_none()) {
            Some(free) => *free = Some(bias),
            None => self.has_too_many_biases = true,
        }
        self
    }
}

impl<'a> From<View<'a>> for Sum<'a> {
    fn from(rows: View<'a>) -> Self {
        Self::new(rows)
    }
}

impl<'a> Argument<'a> for Routing<'a> {
    fn slices(&self) -> impl IntoIterator<Item = Option<TrackedSlice>> {
        [Some(self.topk_idx), self.weights].map(|view| view?.tracked)
    }
}

impl<'a> Argument<'a> for Input<'a> {
    fn slices(&self) -> impl IntoIterator<Item = Option<TrackedSlice>> {
        [Some(self.data), self.scales, self.global_scale].map(|view| view?.tracked)
    }
}

impl<'a> Argument<'a> for Output<'a> {
    fn slices(&self) -> impl IntoIterator<Item = Option<TrackedSlice>> {
        [Some(&self.data), self.scales.as_ref()].map(|view| view?.0.tracked)
    }
}

impl<'a> Argument<'a> for Sum<'a> {
    fn slices(&self) -> impl IntoIterator<Item = Option<TrackedSlice>> {
        let [first, second] = self.biases;
        let counters = self.row_counters.map(|it| it.counters);
        [Some(self.rows), self.weights, self.topk_idx, first, second, counters]
            .map(|view| view?.tracked)
    }
}
