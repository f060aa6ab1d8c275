//! Which scenario runs where.
//!
//! Each row of [`SCENARIOS`] lists its columns. Each of [`SUITES`] runs one column.

use crate::RANKS;
use crate::gpu::graphs;
use crate::harness::{Scenario, TestConfig};
use crate::scenarios::*;
use crate::suite::Needs::{self, Gpu, Nothing, Time};
use crate::suite::Ranks::{Processes, Simulated, Threads};
use crate::suite::Suite;

/// A set of the columns below.
pub type Columns = u32;

/// The host backend.
const H: Columns = 1 << 0;
/// The host backend in latency mode. It has no low-latency protocol, so this column holds only what
/// the mode changes there: the rules of split calls, routing inside dispatch, and masking.
const HL: Columns = 1 << 1;
/// The host backend in several NVLink domains, which libfabric connects.
const HD: Columns = 1 << 2;
/// The same in latency mode.
const HDL: Columns = 1 << 3;
/// The host backend in two NVLink domains, whose rows the group carries.
const HG: Columns = 1 << 4;
/// The kernels of the throughput protocol.
const T: Columns = 1 << 5;
/// The kernels of the low-latency protocol.
const LL: Columns = 1 << 6;
/// The kernels for several NVLink domains.
const D: Columns = 1 << 7;
/// The same in latency mode.
const DL: Columns = 1 << 8;
/// A GPU in several NVLink domains, whose rows the group carries.
const G: Columns = 1 << 9;
/// Two NVLink domains of processes, whose rows MPI carries.
const MPI: Columns = 1 << 10;

// The simulator runs the columns `T`, `LL`, `D` and `DL`, and these marks say when.

/// In two NVLink domains in `make test` too, and not only in the sweep.
const NET: Columns = 1 << 28;
/// Likewise where each rank is a domain of its own, in latency mode.
const APART: Columns = 1 << 27;
/// Only in the sweep.
const SLOW: Columns = 1 << 29;
/// With plain loads in `make test` too, and not only in the sweep.
const PLAIN: Columns = 1 << 30;
/// Never: it has no graphs, no transport, and no tensor that spans two mappings.
const UNSIMULATED: Columns = 1 << 31;

fn unless_slow(marks: Columns) -> Option<Needs> {
    (marks & UNSIMULATED == 0).then_some(if marks & SLOW == 0 { Nothing } else { Time })
}

fn if_marked_plain(marks: Columns) -> Option<Needs> {
    unless_slow(if marks & PLAIN == 0 { marks | SLOW } else { marks })
}

fn if_marked_net(marks: Columns) -> Option<Needs> {
    unless_slow(if marks & NET == 0 { marks | SLOW } else { marks })
}

fn if_marked_apart(marks: Columns) -> Option<Needs> {
    unless_slow(if marks & APART == 0 { marks | SLOW } else { marks })
}

fn in_the_sweep(marks: Columns) -> Option<Needs> {
    unless_slow(marks | SLOW)
}

/// Domains of one, three and two ranks, which are not consecutive.
const fn uneven(config: TestConfig) -> TestConfig {
    config.in_domains(|rank| [0, 1, 1, 2, 1, 2][rank % 6])
}

#[rustfmt::skip]
pub const SUITES: &[Suite] = &[
    Suite { name: "throughput::host_threads", column: H, ranks: Threads(RANKS),
            config: TestConfig::HOST, needs: Nothing, other_rank_counts: &[1, 2, 6, 8, 12, 72] },
    Suite { name: "throughput::host_mpirun", column: H, ranks: Processes(2),
            config: TestConfig::HOST, needs: Nothing, other_rank_counts: &[] },
    Suite { name: "latency_mode::host_threads", column: HL, ranks: Threads(RANKS),
            config: TestConfig::HOST.latency(), needs: Nothing, other_rank_counts: &[] },
    Suite { name: "across_domains::host_threads", column: HD, ranks: Threads(4),
            config: TestConfig::HOST.two_nodes(), needs: Nothing, other_rank_counts: &[2, 12] },
    Suite { name: "across_domains::host_latency_mode", column: HDL, ranks: Threads(4),
            config: TestConfig::HOST.two_nodes().latency(), needs: Nothing, other_rank_counts: &[] },
    Suite { name: "across_domains::sweep_no_local", column: H, ranks: Threads(RANKS),
            config: TestConfig::HOST.no_local(), needs: Time, other_rank_counts: &[] },
    Suite { name: "across_domains::sweep_latency_mode", column: HL, ranks: Threads(4),
            config: TestConfig::HOST.two_nodes().latency(), needs: Time, other_rank_counts: &[] },
    Suite { name: "over_group::host_threads", column: HG, ranks: Threads(4),
            config: TestConfig::HOST.two_nodes().over_group(), needs: Nothing, other_rank_counts: &[2, 12] },
    Suite { name: "over_mpi::host_mpirun", column: MPI, ranks: Processes(4),
            config: TestConfig::HOST.two_nodes().over_group(), needs: Nothing, other_rank_counts: &[] },
    Suite { name: "simulator::throughput", column: T, ranks: Simulated(RANKS, unless_slow),
            config: TestConfig::SIMULATED, needs: Time, other_rank_counts: &[1, 2, 33, 72] },
    Suite { name: "simulator::plain_loads", column: T, ranks: Simulated(RANKS, if_marked_plain),
            config: TestConfig::PLAIN_LOADS.simulated(), needs: Time, other_rank_counts: &[33] },
    Suite { name: "simulator::low_latency", column: LL, ranks: Simulated(RANKS, unless_slow),
            config: TestConfig::SIMULATED.latency(), needs: Time, other_rank_counts: &[1, 2, 33, 72] },
    Suite { name: "simulator::two_nodes", column: D, ranks: Simulated(4, if_marked_net),
            config: TestConfig::SIMULATED.two_nodes(), needs: Time, other_rank_counts: &[66] },
    Suite { name: "simulator::two_nodes_latency", column: DL, ranks: Simulated(4, if_marked_net),
            config: TestConfig::SIMULATED.two_nodes().latency(), needs: Time, other_rank_counts: &[] },
    Suite { name: "simulator::no_local", column: D, ranks: Simulated(RANKS, in_the_sweep),
            config: TestConfig::SIMULATED.no_local(), needs: Nothing, other_rank_counts: &[2] },
    Suite { name: "simulator::no_local_latency", column: DL, ranks: Simulated(RANKS, if_marked_apart),
            config: TestConfig::SIMULATED.no_local().latency(), needs: Time, other_rank_counts: &[33] },
    Suite { name: "simulator::uneven_plain_loads", column: D, ranks: Simulated(6, in_the_sweep),
            config: uneven(TestConfig::PLAIN_LOADS.simulated()), needs: Nothing, other_rank_counts: &[4] },
    Suite { name: "simulator::uneven_latency", column: DL, ranks: Simulated(6, in_the_sweep),
            config: uneven(TestConfig::SIMULATED.latency()), needs: Nothing, other_rank_counts: &[4] },
    Suite { name: "throughput::gpu_threads", column: T, ranks: Threads(RANKS),
            config: TestConfig::GPU, needs: Gpu, other_rank_counts: &[1, 2, 6, 8, 12] },
    Suite { name: "throughput::gpu_plain_loads", column: T, ranks: Threads(RANKS),
            config: TestConfig::PLAIN_LOADS, needs: Gpu, other_rank_counts: &[1, 8] },
    Suite { name: "throughput::gpu_mpirun", column: T, ranks: Processes(4),
            config: TestConfig::GPU, needs: Gpu, other_rank_counts: &[] },
    Suite { name: "latency::gpu_threads", column: LL, ranks: Threads(RANKS),
            config: TestConfig::GPU.latency(), needs: Gpu, other_rank_counts: &[1, 2, 6, 8, 12] },
    Suite { name: "latency::gpu_mpirun", column: LL, ranks: Processes(4),
            config: TestConfig::GPU.latency(), needs: Gpu, other_rank_counts: &[] },
    Suite { name: "two_nodes::gpu_threads", column: D, ranks: Threads(8),
            config: TestConfig::GPU.two_nodes(), needs: Gpu, other_rank_counts: &[] },
    Suite { name: "two_nodes::gpu_threads_latency", column: DL, ranks: Threads(8),
            config: TestConfig::GPU.two_nodes().latency(), needs: Gpu, other_rank_counts: &[] },
    Suite { name: "two_nodes::gpu_mpirun", column: D, ranks: Processes(4),
            config: TestConfig::GPU.two_nodes(), needs: Gpu, other_rank_counts: &[] },
    Suite { name: "two_nodes::gpu_mpirun_latency", column: DL, ranks: Processes(4),
            config: TestConfig::GPU.two_nodes().latency(), needs: Gpu, other_rank_counts: &[] },
    Suite { name: "no_local::gpu_threads", column: D, ranks: Threads(8),
            config: TestConfig::GPU.no_local(), needs: Gpu, other_rank_counts: &[] },
    Suite { name: "no_local::gpu_threads_latency", column: DL, ranks: Threads(8),
            config: TestConfig::GPU.no_local().latency(), needs: Gpu, other_rank_counts: &[] },
    Suite { name: "no_local::gpu_mpirun", column: D, ranks: Processes(4),
            config: TestConfig::GPU.no_local(), needs: Gpu, other_rank_counts: &[] },
    Suite { name: "no_local::gpu_mpirun_latency", column: DL, ranks: Processes(4),
            config: TestConfig::GPU.no_local().latency(), needs: Gpu, other_rank_counts: &[] },
    Suite { name: "over_group::gpu_two_nodes", column: G, ranks: Threads(8),
            config: TestConfig::GPU.two_nodes().over_group(), needs: Gpu, other_rank_counts: &[] },
    Suite { name: "over_group::gpu_no_local", column: G, ranks: Threads(8),
            config: TestConfig::GPU.no_local().over_group(), needs: Gpu, other_rank_counts: &[] },
    Suite { name: "over_mpi::gpu_mpirun", column: MPI, ranks: Processes(4),
            config: TestConfig::GPU.two_nodes().over_group(), needs: Gpu, other_rank_counts: &[] },
];

pub const SCENARIOS: &[(&str, Scenario, Columns)] = rows! {
    shapes::any_rank_count => H | T | LL | D | DL | G | PLAIN | NET,
    shapes::a_buffer_for_one_token => H | HD | T | LL | D | DL | NET,
    shapes::hidden_sizes => H | T | LL | D | DL | G | SLOW,
    shapes::topk_values => H | T | LL | D | DL | G | SLOW,
    shapes::expert_counts => H | T | LL | D | DL | G,
    shapes::uneven_and_zero_tokens => H | HD | HG | T | LL | D | DL | G | SLOW,
    shapes::all_tokens_to_one_rank => H | T | LL | D | DL | G,
    shapes::repeated_ids => H | T | LL | D | DL | G,
    shapes::empty_tensors_at_address_zero => H | HD | T | LL | D | DL | G,
    shapes::masked_slots_with_nan_weights => H | T | LL | D | DL | G,
    shapes::aligned_experts => H | T | LL | D | DL | G,
    shapes::experts_at_a_fixed_capacity => H | HD | HG | T | LL | D | DL | G,

    payloads::every_float_type => H | T | LL | D | DL | G | PLAIN,
    payloads::every_bit_pattern => H | T | LL | D | DL | G,
    payloads::special_values_in_sums => H | HD | HG | T | LL | D | DL | G,
    payloads::every_sum_option => H | HD | T | LL | D | DL | G | SLOW,
    payloads::opaque_rows_with_any_scales => H | T | LL | D | DL | G,
    payloads::scales_by_expert => H | HD | HG | T | LL | D | DL | G | PLAIN,
    payloads::fused_quantization => H | T | LL | D | DL | G | SLOW,
    payloads::fused_quantization_of_edge_blocks => H | T | LL | D | DL | G,

    microscaled::microscaled_rows_of_any_length => H | HD | HG | T | LL | D | DL | G | NET,
    microscaled::microscaled_blocks_of_any_values => H | T | LL,
    microscaled::scales_in_tiles => H | HD | HG | T | LL | D | DL | G,
    microscaled::an_fp8_combine => H | HD | T | LL | D | DL | NET,
    microscaled::what_cannot_be_quantized_is_refused => H,
    microscaled::ranks_that_disagree_on_fp8_fail => H | HD | T | LL | D,

    producers::a_combine_awaits_its_rows => H | HD | T | LL | DL | NET,
    producers::rows_leave_as_their_counters_arrive => LL,
    producers::a_row_that_never_comes_fails_the_call => H | T | LL | DL,

    random::random_steps => H | HL | HD | HG | T | LL | D | DL | G | SLOW,

    counters::a_hot_expert_stands_out => H | HL | HD | HG | T | LL | D | DL | G,
    counters::a_slow_rank_stands_out => H | HD | HG | T | LL | D | DL | G,

    memory::any_mix_of_shared_and_ordinary => H | T | D | G | SLOW,
    memory::scales_apart_from_their_rows => H | T | D | G,
    memory::registered_memory => H | HD | HG | T | D | G | PLAIN,
    memory::a_grown_heap => H | T | D | G | UNSIMULATED,
    memory::a_heap_of_the_caller => H | HD | T | D | G,
    memory::a_ring_that_wraps => H | T | D | G | SLOW,
    memory::narrow_rows_wrap_the_ring => T,
    memory::any_tuning_gives_the_same_rows => H | T,
    memory::a_fast_sender_waits_for_its_ring => H | T,
    memory::staging_is_bounded => H | HD | T | D | G,

    plans::a_short_row_budget => H | HD | HG | T | D | G | NET,
    plans::a_short_output => H | HD | HG | T | D | G,
    plans::a_short_output_leaves_the_plan_routed => H | T,
    plans::a_dispatch_is_a_routing_and_a_planned_dispatch => H | T,
    plans::a_short_expert_capacity => H | T | D | G,
    plans::exact_allocation => H | HD | HG | T | D | G,
    plans::the_worst_case_is_enough => H | T | LL | D | DL | G,
    plans::hundreds_of_live_plans => H | T | LL | D | DL | G | SLOW,
    plans::a_plan_routed_again => H | HL | HD | HG | T | LL | D | DL | G,
    plans::foreign_and_unrouted_plans => H | HD | T | D | G,

    exact::a_plan_that_follows_the_guess => H | HD | HG | T | LL | D | DL | G | NET,
    exact::a_wrong_guess_of_one_rank_is_unseen_by_the_others => H | HD | HG | T | D | G,
    exact::the_callers_own_budget_still_holds => H | HD | HG | T | D | G,

    order::calls_back_to_back_with_slow_ranks => H | T | LL | D | DL | G,
    order::dot_products_are_reproducible => H | T | D | G | PLAIN,
    order::sm_budgets_that_differ => T | LL | D | DL | G | SLOW,
    order::calls_from_threads_without_a_context => LL | DL,

    faults::ids_out_of_range => H | HL | HD | HDL | HG | T | LL | D | DL | G,
    faults::bad_arguments => H | HL | T | LL | D | DL | G,
    faults::configs_that_differ => H | HD | T | D | G,
    faults::calls_that_differ => H | HD | HG | T | D | G | NET,
    faults::a_late_rank => H | HD | HG | T | LL | D | DL | G,
    faults::an_absent_rank => H | HD | HG | T | D | G | MPI | PLAIN,

    failures::sums_on_a_plan_that_overflowed_are_nan => H | HD | HG | T | LL | D | DL | G,
    failures::sums_that_the_ranks_disagree_on_are_nan => H | HD | HG | T | LL | D | DL | G,
    failures::a_sum_that_times_out_is_nan => H | HD | HG | T | LL | D | DL | G,
    failures::a_bad_id_is_not_blamed_on_a_later_call => H | HD | HG | T | LL | D | DL,
    failures::an_interrupt_ends_a_wait => H | HD | T | LL | D | DL,

    masks::a_masked_rank_is_left_out => H | HL | HD | T | LL | D | DL | PLAIN,
    masks::a_dead_rank_is_never_written_to => H | HD | T | LL | D | DL,
    masks::survivors_regroup_after_a_timeout => H | HL | HD | T | LL | D | DL,
    masks::a_plan_that_overflowed_on_a_masked_rank_is_refused => H | HL | HD | T | LL | D | DL,
    masks::a_regroup_ends_all_plans_at_any_count_of_calls => H | HD | T | D,
    masks::ranks_of_different_buffers_cannot_regroup => H | T | D,
    masks::a_missing_rank_is_masked => HL | HDL | LL | DL | NET | APART,

    membership::any_rank_can_be_replaced => H | HD | T | LL | D | DL,
    membership::an_absent_rank_joins_later => H | HD | T | LL | D | DL,
    membership::survivors_grow_and_register_and_close => H | HD | T | D,
    membership::a_newcomer_that_does_not_fit_changes_nothing => H | HD,
    membership::a_suspended_buffer_refuses_calls_and_resumes => H | HD | T | LL | D | DL,
    membership::a_rank_is_replaced_during_a_suspension => H | HD | LL | DL,

    decode::a_decode_step => HL | HDL | LL | DL | NET,
    decode::a_few_tokens_of_any_payload => LL,
    decode::a_tiny_combine_gives_the_same_sums => LL,
    decode::a_combine_just_too_large_to_be_small_sums_everything => LL,
    decode::specialized_and_general_kernels_agree => LL,
    decode::offered_rows_are_pushed_if_a_peer_offers_none => LL,
    decode::offered_rows_outlast_their_readers => LL,
    decode::a_combine_in_slices => LL,
    decode::padding_is_left_alone_on_request => LL,
    decode::a_buffer_for_prefill_also_decodes => HL | HDL | LL | DL | NET,
    decode::split_calls_in_every_order_with_slow_ranks => HL | HDL | LL | DL,
    decode::calls_that_would_overtake_too_far_are_refused => HL | HDL | LL | DL,
    decode::a_short_rank_fails_the_step_everywhere => HL | HDL | LL | DL,
    decode::ranks_that_disagree_or_stay_away => HL | HDL | LL | DL,
    decode::a_call_that_falls_back_to_the_throughput_protocol_warns_once => HL,
    decode::the_capacity_decides_the_mode_and_bounds_the_buffer => HL | HDL | LL | DL,

    domains::a_chunk_at_a_time => HD | HG | D | G | MPI,
    domains::the_group_has_no_latency_mode_and_no_masks => HG | G,
    domains::both_carriers_give_the_same_bits => HD | D | UNSIMULATED,
    domains::a_whole_domain_is_masked => HDL | DL | NET,
    domains::a_dispatch_that_cannot_be_split_warns_once => HDL | DL,
    domains::a_buffer_for_prefill_splits_no_call_and_warns_once => HDL | DL,
    domains::ranks_finish_in_different_orders => HDL | DL | NET,
    domains::a_heap_without_room_for_mailboxes_takes_the_group => HD,

    replicas::replicas_level_each_domain => H | HL | HD | HG | T | LL | D | DL | G | NET,
    replicas::placed_replicas_share_their_rows_evenly => H | HD | HG | T,
    replicas::replicas_in_any_memory_get_weights_and_give_gradients => H | HD | HG | T,
    replicas::replicas_share_the_ring_with_other_calls => H | HD | HG | T | LL | D | DL | G | NET,
    replicas::bad_arguments_of_replicas => H,
    replicas::ranks_that_disagree_on_replicas => H | HD | T,
    replicas::a_bad_table_of_replicas => H | T,
    replicas::a_rank_that_misses_a_sum_of_replicas => H | HG | T,
    replicas::a_masked_rank_gets_no_replica => H | HD | T | LL,
    replicas::an_absent_rank_gets_no_replica => H | T,
    replicas::replicas_in_a_graph_follow_the_batch_and_the_placement => T | LL | UNSIMULATED,

    graphs::the_first_call_is_captured_and_the_routing_changes_between_replays => T | LL | D | DL | UNSIMULATED,
    graphs::graphs_and_eager_calls_share_a_buffer_in_any_order => T | LL | D | DL | UNSIMULATED,
    graphs::a_send_phase_waits_for_nobody_and_replays_in_a_graph_of_its_own => LL | DL | UNSIMULATED,
    graphs::a_call_that_waits_is_refused_and_the_capture_goes_on => T | D | UNSIMULATED,
    graphs::a_graph_outlives_a_suspension_and_the_replacement_of_a_peer => T | LL | D | DL | UNSIMULATED,
    graphs::every_replay_reports_a_short_budget => T | D | UNSIMULATED,
    graphs::a_call_over_the_group_is_refused_and_the_capture_survives => G,
    graphs::a_replay_between_the_phases_of_a_call_leaves_it_alone => LL | DL | UNSIMULATED,
    graphs::a_plan_that_a_replay_routed_is_completed_for_the_backward_pass => LL | DL | UNSIMULATED,
    graphs::replays_after_a_lost_rank_give_nan_and_an_error => T | LL | D | DL | UNSIMULATED,
};
