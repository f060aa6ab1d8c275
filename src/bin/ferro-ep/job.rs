//! Turns flags and a routing file into the configurations to run.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use clap::ValueEnum;
use ferro_ep::{Backend, Config, ConfigBuilder, PlanSpec};

use crate::args::{
    BackendChoice, JobArgs, MAX_SLOTS, ModeChoice, Op, Payload, RowMemory, RowOrder, spelling,
};
use crate::failure::{Failure, Result};
use crate::npy::{LAYER_HINT, Recording};
use crate::replicas::Replicas;
use crate::tuning::Tuning;
use ferro_ep::reference::noise::Seed;
use ferro_ep::reference::placement::{Layout, Placement};
use ferro_ep::reference::replicas::Replicated;

/// A sample has about this many top-k slots, but at least this many tokens of each rank.
const SAMPLE_SLOTS: usize = 1 << 16;
const SAMPLE_TOKENS: usize = 32;

/// The lists that a command runs when their flags are absent.
pub struct Defaults {
    pub layouts: &'static [RowOrder],
    /// For a decode step.
    pub decode_layouts: &'static [RowOrder],
    pub memories: &'static [RowMemory],
}

/// One operation on one routing. Its result depends on nothing else.
#[derive(Clone)]
pub struct Case {
    pub op: Op,
    pub layout: RowOrder,
    pub payload: Payload,
    /// The most that any rank has.
    pub tokens: usize,
    /// With replicas, that of the physical ids.
    pub placement: Arc<Placement>,
    pub replicated: Option<Arc<Replicated>>,
}

/// Everything that `check` or `bench` runs: each case, in each memory, at each SM budget and tuning.
pub struct Job {
    pub ranks: usize,
    pub hidden: usize,
    pub experts: usize,
    pub topk: usize,
    pub seed: Seed,
    pub replicas: Replicas,
    /// Each rank's NVLink domain. With replicas, it must be set before any case is routed.
    pub domains: OnceLock<Vec<usize>>,
    token_counts: Vec<usize>,
    layouts: Vec<RowOrder>,
    pub ops: Vec<Op>,
    payloads: Vec<Payload>,
    steps: Vec<(Op, Payload)>,
    file: Option<Recording>,
    /// Routing a large job takes seconds, so it waits until the job is known to fit.
    cases: OnceLock<Vec<Case>>,
    sample: OnceLock<Vec<Case>>,
    pub memories: Vec<RowMemory>,
    /// `None` leaves the budget to the library.
    pub budgets: Vec<Option<usize>>,
    pub tunings: Vec<Tuning>,
    pub config: ConfigBuilder,
    pub backend: Backend,
    pub timeout: Duration,
    pub json: bool,
    /// What the user should know of how the input was understood.
    pub notes: Vec<String>,
}

impl Job {
    /// `ranks` comes from the launcher or from `--ranks`.
    pub fn new(
        args: &JobArgs,
        defaults: Defaults,
        backend: Backend,
        ranks: Option<usize>,
    ) -> Result<Self> {
        let on_gpu = backend == Backend::Cuda;
        let file =
            args.routing.as_deref().map(|path| Recording::read(path, args.layer)).transpose()?;
        let file_ranks = file.as_ref().and_then(|file| file.ranks);
        let ranks = ranks.or(file_ranks).unwrap_or(if on_gpu { 8 } else { 2 });
        if ranks > Config::MAX_RANKS {
            let hint =
                if file_ranks == Some(ranks) { format!(" ({LAYER_HINT})") } else { "".into() };
            return Err(Failure::usage(format_args!(
                "{ranks} ranks; use at most {}{hint}",
                Config::MAX_RANKS
            )));
        }
        let (experts, topk, all_tokens) = match &file {
            Some(file) => shape_of_file(args, file, ranks)?,
            None => {
                let experts = args.experts.unwrap_or(256);
                (experts, args.topk.unwrap_or(experts.min(8)), if on_gpu { 4096 } else { 1024 })
            }
        };
        let token_counts = or_default(&args.tokens, &[all_tokens]);
        let most_tokens = token_counts.iter().copied().max().unwrap_or(0);
        let config = Config::builder(most_tokens, args.hidden, topk).plain_loads(args.plain_loads);
        let config = args.group.configure(config.mode(args.mode), backend);
        let tunings = Tuning::all(args);
        for tuning in &tunings {
            tuning.apply(config.clone()).build().map_err(Failure::usage)?;
        }
        if ranks * most_tokens * topk > MAX_SLOTS {
            return Err(Failure::usage(format_args!(
                "{ranks} ranks of {most_tokens} tokens are more than the oracle can hold; \
                 use at most {} tokens",
                MAX_SLOTS / ranks / topk
            )));
        }
        let steps = steps(args)?;
        args.replicas.check(experts, ranks)?;

        let decodes = args.mode == ModeChoice::Latency || args.op.contains(&Op::RoundTrip);
        let layouts = if decodes { defaults.decode_layouts } else { defaults.layouts };

        let mut notes: Vec<_> = file.iter().filter_map(|file| file.note.clone()).collect();
        if cfg!(no_kernels) && !on_gpu && args.group.backend == BackendChoice::Auto {
            notes.push(
                "this build has only the host backend, since it was made without nvcc".into(),
            );
        }
        let budgets: Vec<_> = args.sms.iter().filter(|_| on_gpu).copied().map(Some).collect();
        Ok(Self {
            ranks,
            hidden: args.hidden,
            experts,
            topk,
            seed: Seed(args.seed),
            replicas: args.replicas,
            domains: OnceLock::new(),
            token_counts,
            layouts: or_default(&args.layout, layouts),
            ops: args.op.clone(),
            payloads: args.dtype.clone(),
            steps,
            file,
            cases: OnceLock::new(),
            sample: OnceLock::new(),
            memories: or_default(&args.memory, defaults.memories),
            budgets: or_default(&budgets, &[None]),
            tunings,
            config,
            backend,
            timeout: args.group.timeout(),
            json: args.group.json,
            notes,
        })
    }

    /// What decides the sequence of collective calls, by the flag that sets it.
    pub fn common_fields(&self) -> [(&'static str, String); 8] {
        fn list(values: impl IntoIterator<Item = impl ValueEnum>) -> String {
            values.into_iter().map(spelling).collect::<Vec<_>>().join(",")
        }
        let tokens: Vec<_> = self.token_counts.iter().map(usize::to_string).collect();
        [
            ("--op", list(self.ops.clone())),
            ("--dtype", list(self.payloads.clone())),
            ("--layout", list(self.layouts.clone())),
            ("--memory", list(self.memories.clone())),
            ("--replicas", self.replicas.to_string()),
            ("--tokens", tokens.join(",")),
            ("the length of --sms", self.budgets.len().to_string()),
            ("the count of tunings", self.tunings.len().to_string()),
        ]
    }

    /// The top-k slots of all ranks, in all the routings that the oracle places.
    pub fn placed_slots(&self) -> usize {
        self.ranks * self.token_counts.iter().sum::<usize>() * self.topk * self.layouts.len()
    }

    pub fn cases(&self) -> &[Case] {
        self.cases.get_or_init(|| self.route(1))
    }

    /// The cases on a small sample of the tokens, and how many tokens each of those stands for.
    pub fn sample(&self) -> (&[Case], usize) {
        let most_tokens = self.token_counts.iter().copied().max().unwrap_or(0);
        let stride = (self.placed_slots() / SAMPLE_SLOTS).min(most_tokens / SAMPLE_TOKENS).max(1);
        (self.sample.get_or_init(|| self.route(stride)), stride)
    }

    /// The cases with only one token in every `stride`.
    fn route(&self, stride: usize) -> Vec<Case> {
        let Self { ranks, experts, topk, seed, .. } = *self;
        let mut cases = Vec::new();
        for &tokens in &self.token_counts {
            let ids = match &self.file {
                Some(file) => {
                    let sample = |ids: &[i64]| {
                        ids.chunks(topk).take(tokens).step_by(stride).flatten().copied().collect()
                    };
                    file.split(ranks).into_iter().map(sample).collect()
                }
                None => seed.named("ids").uniform_ids(
                    &vec![tokens.div_ceil(stride); ranks],
                    experts,
                    topk,
                ),
            };
            let routes = seed.named("weights").routes(ids, experts, topk);
            let replicated = self.domains.get().and_then(|it| self.replicas.planned(&routes, it));
            let routes = replicated.as_ref().map_or(routes, |it| it.physical.clone());
            for &layout in &self.layouts {
                let order = match layout {
                    RowOrder::Compact => Layout::Compact,
                    RowOrder::Expert => Layout::ExpertMajor { alignment: 1, capacity: None },
                };
                let placement = Placement::new(routes.clone(), order);
                for &(op, payload) in &self.steps {
                    let (placement, replicated) = (placement.clone(), replicated.clone());
                    cases.push(Case { op, layout, payload, tokens, placement, replicated });
                }
            }
        }
        cases
    }
}

/// The experts, the top-k and the most tokens of a rank, unless the flags contradict the file.
fn shape_of_file(args: &JobArgs, file: &Recording, ranks: usize) -> Result<(usize, usize, usize)> {
    let tokens = if file.ranks.is_some() { file.tokens } else { file.tokens.div_ceil(ranks) };
    let conflict = if let Some(recorded) = file.ranks.filter(|&recorded| recorded != ranks) {
        format!(
            "is for {recorded} ranks but the job has {ranks}; \
             run {recorded}, or save it as [tokens, topk] to split it over any number ({LAYER_HINT})"
        )
    } else if let Some(topk) = args.topk.filter(|&topk| topk != file.topk) {
        format!("has top-k {} but --topk is {topk}; leave --topk out", file.topk)
    } else if let Some(wanted) = args.tokens.iter().find(|&&wanted| wanted > tokens) {
        format!("has {tokens} tokens a rank but --tokens is {wanted}; ask for at most {tokens}")
    } else {
        // An id past the limit is left for the library to report, with its token and slot.
        let valid = file.ids.iter().filter(|id| (0..PlanSpec::MAX_EXPERTS as i64).contains(id));
        let named = valid.max().map_or(1, |&last| last as usize + 1);
        return Ok((args.experts.unwrap_or(named), file.topk, tokens));
    };
    Err(Failure::usage(format_args!("the routing file {conflict}")))
}

/// The pairs of operation and payload that exist.
fn steps(args: &JobArgs) -> Result<Vec<(Op, Payload)>> {
    if args.dtype.contains(&Payload::Nvfp4Fused) && !args.hidden.is_multiple_of(32) {
        return Err(Failure::usage(format_args!(
            "hidden is {}, but NVFP4 rows must fill 16-byte vectors; use a multiple of 32",
            args.hidden
        )));
    }
    if args.dtype.iter().any(|payload| payload.is_quantized()) && !args.hidden.is_multiple_of(16) {
        return Err(Failure::usage(format_args!(
            "hidden is {}, but FP8 rows must fill 16-byte vectors; use a multiple of 16",
            args.hidden
        )));
    }
    let pairs = args.op.iter().flat_map(|&op| args.dtype.iter().map(move |&payload| (op, payload)));
    let steps: Vec<_> =
        pairs.filter(|(op, dtype)| *op != Op::Combine || !dtype.is_quantized()).collect();
    if steps.is_empty() {
        return Err(Failure::usage("combine does not sum FP8; use --dtype bf16, fp16 or fp32"));
    }
    Ok(steps)
}

fn or_default<T: Clone>(given: &[T], default: &[T]) -> Vec<T> {
    if given.is_empty() { default } else { given }.to_vec()
}
