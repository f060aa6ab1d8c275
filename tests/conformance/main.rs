//! One suite for every backend and every kind of rank, judged by the program's oracle.
//!
//! A scenario is what one rank does. The macro below turns each into a test on host threads and
//! two on GPU threads, and the tests under mpirun go through a protocol's whole list in one job.

mod checker;
mod gpu;
mod harness;
#[path = "../../src/bin/ferro-ep/oracle/mod.rs"]
mod oracle;
mod scenarios;

use harness::{Rig, Scenario};

/// The fewest at which a rank has two peers, and which divides no power of two.
const RANKS: usize = 3;

macro_rules! on_threads {
    ($rig:expr, [$($attribute:meta)?], $name:ident, $ranks:expr, $scenario:path) => {
        #[test]
        $(#[$attribute])?
        fn $name() {
            $rig.on_threads($ranks, $scenario);
        }
    };
}

macro_rules! suite {
    (
        $protocol:ident: $rig:expr,
        scenarios: { $($module:ident: [$($name:ident),* $(,)?]),* $(,)? } $(,)?
    ) => {
        mod $protocol {
            use super::*;

            const SCENARIOS: &[(&str, Scenario)] =
                &[$($((stringify!($name), scenarios::$module::$name)),*),*];

            suite!(@threads host_threads, $rig(Rig::HOST), [], [$($($module::$name)*)*]);
            suite!(@threads gpu_threads, $rig(Rig::GPU), [ignore = "needs a GPU"], [$($($module::$name)*)*]);
            suite!(@threads gpu_plain_loads, $rig(Rig::PLAIN_LOADS), [ignore = "needs a GPU"], [$($($module::$name)*)*]);
            on_threads!($rig(Rig::HOST), [], host_seventy_two_ranks, 72, scenarios::shapes::any_rank_count);

            #[test]
            fn host_mpirun() {
                $rig(Rig::HOST).on_processes(2, concat!(stringify!($protocol), "::host_mpirun"), SCENARIOS);
            }

            /// Processes that share a GPU take minutes over this unless MPS is running.
            #[test]
            #[ignore = "needs a GPU"]
            fn gpu_mpirun() {
                $rig(Rig::GPU).on_processes(4, concat!(stringify!($protocol), "::gpu_mpirun"), SCENARIOS);
            }
        }
    };
    (@threads $group:ident, $rig:expr, $marks:tt, [$($module:ident::$name:ident)*]) => {
        mod $group {
            use super::*;
            $(on_threads!($rig, $marks, $name, RANKS, scenarios::$module::$name);)*
            on_threads!($rig, $marks, one_rank, 1, scenarios::shapes::any_rank_count);
            on_threads!($rig, $marks, two_ranks, 2, scenarios::shapes::any_rank_count);
            on_threads!($rig, $marks, six_ranks, 6, scenarios::shapes::any_rank_count);
            on_threads!($rig, $marks, eight_ranks, 8, scenarios::shapes::any_rank_count);
            on_threads!($rig, $marks, twelve_ranks, 12, scenarios::shapes::any_rank_count);
        }
    };
}

suite! {
    throughput: std::convert::identity,
    scenarios: {
        shapes: [
            any_rank_count,
            hidden_sizes,
            topk_values,
            expert_counts,
            uneven_and_zero_tokens,
            all_tokens_to_one_rank,
            repeated_ids,
            masked_slots_with_nan_weights,
            aligned_experts,
            experts_at_a_fixed_capacity,
        ],
        payloads: [
            every_float_type,
            every_bit_pattern,
            special_values_in_sums,
            every_sum_option,
            opaque_rows_with_any_scales,
            scales_by_expert,
            fused_quantisation,
            fused_quantisation_of_edge_blocks,
        ],
        memory: [
            any_mix_of_shared_and_ordinary,
            scales_apart_from_their_rows,
            registered_memory,
            a_grown_heap,
            a_heap_of_the_caller,
            a_ring_that_wraps,
            staging_is_bounded,
        ],
        plans: [
            a_short_row_budget,
            a_short_output,
            a_short_expert_capacity,
            exact_allocation,
            the_worst_case_is_enough,
            hundreds_of_live_plans,
            a_plan_routed_again,
            foreign_and_unrouted_plans,
        ],
        order: [
            calls_back_to_back_with_slow_ranks,
            sm_budgets_that_differ,
            dot_products_are_reproducible,
        ],
        faults: [
            ids_out_of_range,
            bad_arguments,
            configs_that_differ,
            calls_that_differ,
            a_late_rank,
            an_absent_rank,
        ],
        masks: [a_masked_rank_is_left_out, survivors_regroup_after_a_timeout],
        random: [random_steps],
    },
}

suite! {
    latency: Rig::latency,
    scenarios: {
        decode: [
            a_decode_step,
            halves_in_every_order_with_slow_ranks,
            calls_that_would_overtake_too_far_are_refused,
            a_short_rank_fails_the_step_everywhere,
            ranks_that_disagree_or_stay_away,
            the_capacity_decides_the_mode_and_bounds_the_buffer,
        ],
        shapes: [
            any_rank_count,
            hidden_sizes,
            topk_values,
            expert_counts,
            uneven_and_zero_tokens,
            all_tokens_to_one_rank,
            repeated_ids,
            masked_slots_with_nan_weights,
            aligned_experts,
            experts_at_a_fixed_capacity,
        ],
        payloads: [
            every_float_type,
            every_bit_pattern,
            special_values_in_sums,
            every_sum_option,
            opaque_rows_with_any_scales,
            scales_by_expert,
            fused_quantisation,
            fused_quantisation_of_edge_blocks,
        ],
        plans: [the_worst_case_is_enough, hundreds_of_live_plans, a_plan_routed_again],
        order: [calls_back_to_back_with_slow_ranks, sm_budgets_that_differ],
        faults: [ids_out_of_range, bad_arguments, a_late_rank],
        masks: [a_masked_rank_is_left_out, survivors_regroup_after_a_timeout, a_missing_rank_is_masked],
        random: [random_steps],
    },
}
