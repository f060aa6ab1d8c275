//! The description of one layer's forward and backward pass.

use std::thread;

use ferro_ep::{DType, ScaleFormat};

use super::fixture::{Arena, RankFixture};
use super::guarded::Strides;
use super::prepared::Prepared;
use super::values::Values;
use ferro_ep::reference::noise::Seed;
use ferro_ep::reference::placement::{Layout, Placement, Routes};

pub const EXPERT_MAJOR: Layout = Layout::ExpertMajor { alignment: 1, capacity: None };
pub const LAYOUTS: [Layout; 2] =
    [Layout::Compact, Layout::ExpertMajor { alignment: 4, capacity: None }];

/// What the routers choose.
#[derive(Clone, Copy, Debug)]
pub enum Pattern {
    Uniform,
    /// Only the last `n` experts.
    LastExperts(usize),
    /// Every slot of a token names one expert, as top-k over NaN scores does.
    Repeated,
    /// This many slots in 8 hold -1 and a NaN weight, and so do all of every fifth token's.
    Masked(u64),
    /// On the last rank, token 2's slot 1 and the very last slot hold this id.
    WithId(i64),
}

/// What dispatch sends.
#[derive(Clone, Copy, Debug)]
pub enum Payload {
    Floats,
    /// Rows of `hidden` bytes with `width` scales each.
    Opaque {
        scale: DType,
        width: usize,
        from: Strides,
        to: Strides,
    },
    Quantized {
        format: ScaleFormat,
        to: Strides,
    },
}

/// Which weights an expert-major combine applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Weighting {
    None,
    OfPlan,
    OfCall,
}

/// The size of the plan and of the experts' tensors.
#[derive(Clone, Copy, Debug)]
pub enum Capacity {
    /// This many rows more than the routing needs.
    Spare(usize),
    WorstCase,
}

/// Lists are dealt out to the ranks in turn, so that a step suits any number of ranks.
#[derive(Clone, Debug)]
pub struct Step {
    pub tokens: Vec<usize>,
    pub hidden: usize,
    pub experts: usize,
    pub topk: usize,
    pub pattern: Pattern,
    pub wide_ids: bool,
    pub routed_with_weights: bool,
    /// A factor on all of the routing's weights.
    pub weight_scale: f32,
    pub layout: Layout,
    pub capacity: Capacity,
    pub dtype: DType,
    pub values: Values,
    pub payload: Payload,
    pub weighting: Weighting,
    pub unsummed: bool,
    pub in_rank_order: bool,
    pub as_fp8: bool,
    pub biases: usize,
    /// For `ScaleFormat::Nvfp4`.
    pub global_scale: Option<f32>,
    pub token_arenas: Vec<Arena>,
    pub row_arenas: Vec<Arena>,
    /// By default, received scales lie where their rows do.
    pub scale_arenas: Option<Vec<Arena>>,
    /// A rank that the others have masked.
    pub masked: Option<usize>,
    pub seed: u64,
}

impl Default for Step {
    fn default() -> Self {
        Self {
            tokens: vec![37, 64, 21],
            hidden: 272,
            experts: 16,
            topk: 4,
            pattern: Pattern::Uniform,
            wide_ids: true,
            routed_with_weights: true,
            weight_scale: 1.0,
            layout: Layout::Compact,
            capacity: Capacity::Spare(3),
            dtype: DType::Bf16,
            values: Values::Noise,
            payload: Payload::Floats,
            weighting: Weighting::OfPlan,
            unsummed: false,
            in_rank_order: false,
            as_fp8: false,
            biases: 0,
            global_scale: None,
            token_arenas: vec![Arena::Ordinary],
            row_arenas: vec![Arena::Shared],
            scale_arenas: None,
            masked: None,
            seed: 1,
        }
    }
}

impl Step {
    /// Three ranks cut its low-latency combine into 3, 1 and 2 slices. Few slots name an expert.
    pub fn in_slices() -> Self {
        let (tokens, pattern) = (vec![74, 3, 48], Pattern::Masked(7));
        Self { tokens, pattern, hidden: 2200, experts: 40, topk: 32, ..Self::default() }
    }

    /// Makes every call that applies, one at a time, and checks each.
    pub fn run(&self, fixture: &mut RankFixture) {
        let _print_on_panic = PrintOnPanic(self);
        let mark = fixture.mark();
        Prepared::new(fixture, self).run(fixture);
        fixture.rewind(mark);
    }

    /// Runs with the experts' rows in place, and staged.
    pub fn run_in_both_memories(&self, fixture: &mut RankFixture) {
        for arena in [Arena::Shared, Arena::Ordinary] {
            Self { row_arenas: vec![arena], ..self.clone() }.run(fixture);
        }
    }

    /// Runs in both layouts and both memories.
    pub fn run_every_way(&self, fixture: &mut RankFixture) {
        for layout in LAYOUTS {
            Self { layout, ..self.clone() }.run_in_both_memories(fixture);
        }
    }

    /// The [`routes`](Self::routes) without the masked rank's tokens and experts.
    pub fn surviving_routes(&self, ranks: usize) -> Routes {
        let mut routes = self.routes(ranks);
        if let Some(masked) = self.masked {
            let everyone = Placement::new(routes.clone(), self.layout);
            let slots = routes.ids.iter_mut().flatten().zip(everyone.targets.iter().flatten());
            slots
                .filter(|(_, to)| to.is_some_and(|to| to.rank == masked))
                .for_each(|(id, _)| *id = -1);
            routes.ids[masked].clear();
            routes.weights[masked].clear();
        }
        routes
    }

    pub fn routes(&self, ranks: usize) -> Routes {
        let (seed, experts, topk) = (Seed(self.seed), self.experts, self.topk);
        let tokens: Vec<_> = self.tokens.iter().copied().cycle().take(ranks).collect();
        let choices = if let Pattern::LastExperts(last) = self.pattern { last } else { experts };
        let ids = seed.named("ids").uniform_ids(&tokens, choices, topk);
        let mut routes = seed.named("weights").routes(ids, experts, topk);
        for (rank, (ids, weights)) in routes.ids.iter_mut().zip(&mut routes.weights).enumerate() {
            for index in 0..ids.len() {
                let draw = seed.named("mask").nth(rank).word(index) % 8;
                let is_marked = index == 2 * topk + 1 || index + 1 == ids.len();
                weights[index] *= self.weight_scale;
                match self.pattern {
                    Pattern::LastExperts(_) => ids[index] += (experts - choices) as i64,
                    Pattern::Repeated => ids[index] = ids[index / topk * topk],
                    Pattern::Masked(eighths) if draw < eighths || index / topk % 5 == 4 => {
                        (ids[index], weights[index]) = (-1, f32::NAN);
                    }
                    Pattern::WithId(id) if rank + 1 == ranks && is_marked => ids[index] = id,
                    _ => {}
                }
            }
            if !self.routed_with_weights {
                weights.fill(1.0);
            }
        }
        routes
    }
}

/// Prints the step that a panic came from.
struct PrintOnPanic<'a>(&'a Step);

impl Drop for PrintOnPanic<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("in {:?}", self.0);
        }
    }
}
