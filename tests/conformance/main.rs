//! One suite for every backend and every kind of rank, checked against the oracle.
//!
//! A scenario is what one rank does. `table.rs` says which scenario runs where. This program has
//! its own `main`, so it runs only the functions that a table lists, and ignores test attributes.

/// Makes a slice of `(name, function, value)` from lines of `function => value,`.
macro_rules! rows {
    ($($function:path => $value:expr,)*) => {
        &[$((stringify!($function), $function, $value)),*]
    };
}

mod checker;
mod gpu;
mod harness;
mod limits;
mod losses;
mod profiler;
mod scenarios;
mod simulated;
mod suite;
mod table;

use std::process::ExitCode;

use libtest_mimic::Arguments;

use crate::suite::Needs::Nothing;
use crate::suite::{Test, trial};

/// The fewest at which a rank has two peers. It also divides no power of two.
const RANKS: usize = 3;

/// The tests that start their own ranks, or need none.
const TESTS: &[Test] = rows! {
    checker::the_oracle_orders_rows => Nothing,
    checker::the_oracle_rounds_a_ranks_own_sum_unless_it_travels_unsummed => Nothing,
    checker::the_oracle_plans_replicas => Nothing,
    checker::an_exact_plan_of_replicas_never_exceeds_the_mean => Nothing,
    checker::the_oracle_quantizes => Nothing,
    checker::quantizing_keeps_zeros_and_finite_values => Nothing,
    checker::one_wrong_bit_is_found_in_any_piece_of_a_large_tensor => Nothing,
    checker::the_harness_finds_wrong_rows_changed_inputs_and_stray_writes => Nothing,
    checker::an_output_that_no_call_wrote_is_wrong => Nothing,
    limits::staging_is_flat_and_plans_are_linear_in_the_batch => Nothing,
    limits::what_is_past_a_limit_is_refused_at_once => Nothing,
    limits::the_worst_case_is_exact_past_32_bits_and_saturates => Nothing,
    profiler::every_call_is_a_range_of_its_name => Nothing,
};

fn main() -> ExitCode {
    let mut trials: Vec<_> = table::SUITES.iter().flat_map(suite::Suite::trials).collect();
    for (prefix, tests) in [
        ("", TESTS),
        ("losses::", losses::TESTS),
        ("gpu::", gpu::TESTS),
        ("simulator::", simulated::TESTS),
    ] {
        for &(name, test, needs) in tests {
            trials.push(trial(format!("{prefix}{name}"), needs, test));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
