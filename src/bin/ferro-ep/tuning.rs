//! The settings that change only a call's time, and which of those that were tried is the best.

use std::fmt;

use ferro_ep::ConfigBuilder;
use serde_json::json;

use crate::args::JobArgs;
use crate::report::{Column, Record};

pub const COLUMNS: [Column; 3] = [
    Column::Number("warps", 5, 0),
    Column::Number("chunk_tokens", 12, 0),
    Column::Number("lag", 3, 0),
];

/// `None` leaves a setting to the library.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tuning {
    pub warps: Option<usize>,
    pub chunk_tokens: Option<usize>,
    pub lag: Option<usize>,
}

impl Tuning {
    /// The library's own choice, to compare with, and then every combination of the flags' lists.
    pub fn all(args: &JobArgs) -> Vec<Self> {
        let mut all = vec![Self::default()];
        for warps in or_unset(&args.warps) {
            for chunk_tokens in or_unset(&args.chunk_tokens) {
                all.extend(or_unset(&args.lag).into_iter().map(|lag| Self {
                    warps,
                    chunk_tokens,
                    lag,
                }));
            }
        }
        // With a single combination there is nothing to choose.
        if all.len() == 2 { all.split_off(1) } else { all }
    }

    pub fn fields(self) -> Record {
        let Self { warps, chunk_tokens, lag } = self;
        vec![("warps", json!(warps)), ("chunk_tokens", json!(chunk_tokens)), ("lag", json!(lag))]
    }

    pub fn apply(self, config: ConfigBuilder) -> ConfigBuilder {
        config.warps(self.warps).chunk_tokens(self.chunk_tokens).lag(self.lag)
    }
}

/// As the flags that select it.
impl fmt::Display for Tuning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let flags = [("warps", self.warps), ("chunk-tokens", self.chunk_tokens), ("lag", self.lag)];
        let flags =
            flags.into_iter().filter_map(|(flag, value)| Some(format!("--{flag} {}", value?)));
        let flags = flags.collect::<Vec<_>>().join(" ");
        f.write_str(if flags.is_empty() { "the defaults" } else { &flags })
    }
}

fn or_unset(values: &[usize]) -> Vec<Option<usize>> {
    if values.is_empty() { vec![None] } else { values.iter().copied().map(Some).collect() }
}

/// The times of a sweep, in the order in which it ran.
#[derive(Default)]
pub struct Times(Vec<Time>);

struct Time {
    sms: Option<usize>,
    tuning: Tuning,
    case: String,
    micros: f64,
}

impl Times {
    /// Ignores a record that was not timed.
    pub fn add(&mut self, sms: Option<usize>, tuning: Tuning, case: String, record: &Record) {
        let micros = record.iter().find(|(name, _)| *name == "us").and_then(|(_, us)| us.as_f64());
        self.0.extend(micros.map(|micros| Time { sms, tuning, case, micros }));
    }

    /// For each SM budget, names the fastest tuning for each case. A buffer has only one tuning,
    /// so it also names the fastest for all cases together.
    pub fn best(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for budget in self.0.chunk_by(|a, b| a.sms == b.sms) {
            let passes: Vec<_> = budget.chunk_by(|a, b| a.tuning == b.tuning).collect();
            let [defaults, _, ..] = passes[..] else { continue };
            let mut add_line = |name: &str, is_counted: &dyn Fn(&Time) -> bool| {
                let total = |pass: &[Time]| -> f64 {
                    pass.iter().filter(|it| is_counted(it)).map(|it| it.micros).sum()
                };
                let faster = |a, b| if total(b) < total(a) { b } else { a };
                let best = passes.iter().copied().fold(defaults, faster);
                let (tuning, micros, share) =
                    (best[0].tuning, total(best), total(best) / total(defaults));
                lines.push(format!(
                    "best for {name}: {tuning}, {micros:.1} us, {share:.2} of the defaults' time"
                ));
            };
            defaults.iter().for_each(|first| add_line(&first.case, &|it| it.case == first.case));
            if defaults.len() > 1 {
                add_line("the sum of these", &|_| true);
            }
        }
        lines
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_best_for_all_cases_need_not_be_the_best_for_any() {
        let with = |warps, lag| Tuning { warps: Some(warps), chunk_tokens: None, lag };
        let tunings = [Tuning::default(), with(4, None), with(8, Some(0))];
        let mut times = Times::default();
        for (tuning, micros) in tunings.into_iter().zip([[100, 50], [40, 200], [60, 60]]) {
            for (case, micros) in ["a", "b"].into_iter().zip(micros) {
                times.add(None, tuning, case.into(), &vec![("us", json!(micros))]);
            }
        }
        assert_eq!(
            times.best(),
            [
                "best for a: --warps 4, 40.0 us, 0.40 of the defaults' time",
                "best for b: the defaults, 50.0 us, 1.00 of the defaults' time",
                "best for the sum of these: --warps 8 --lag 0, 120.0 us, 0.80 of the defaults' time",
            ]
        );
    }
}
