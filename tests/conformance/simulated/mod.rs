//! Tests that only the simulator can run.

mod costs;
mod early;
mod links;
mod litmus;
mod network;
mod replicas;
mod shapes;
mod stops;

use crate::suite::Needs::{Nothing, Time};
use crate::suite::Test;

pub const TESTS: &[Test] = rows! {
    litmus::a_message_arrives_only_with_every_fence_and_wait => Nothing,
    litmus::a_wrong_kernel_is_reported_with_its_line => Nothing,
    litmus::a_seed_decides_the_whole_run => Nothing,
    litmus::a_deadlock_says_who_waits_for_whom => Nothing,
    shapes::long_rows_with_tma => Nothing,
    shapes::long_rows_with_plain_loads => Nothing,
    shapes::many_slots_in_both_protocols => Nothing,
    shapes::long_rows_across_domains => Nothing,
    shapes::many_slots_across_domains => Time,
    shapes::the_most_ranks => Nothing,
    stops::a_rank_is_lost_in_the_throughput_protocol => Nothing,
    stops::a_rank_is_lost_in_the_low_latency_protocol => Nothing,
    stops::a_rank_is_lost_between_the_slices_of_a_combine => Nothing,
    stops::a_rank_is_lost_while_it_makes_offers => Nothing,
    stops::offered_rows_outlast_a_reader_that_stops => Nothing,
    stops::every_absent_rank_is_named => Nothing,
    stops::one_of_33_ranks_is_lost => Nothing,
    stops::one_of_72_ranks_is_lost => Nothing,
    stops::a_rank_that_is_masked_while_it_routes_takes_no_wrong_entry => Nothing,
    stops::a_rank_that_is_masked_while_it_pulls_takes_no_wrong_row => Nothing,
    stops::a_rank_that_goes_missing_while_it_pulls_takes_no_wrong_row => Nothing,
    stops::a_rank_that_is_not_mapped_is_never_touched_and_is_named => Nothing,
    network::nine_domains_of_eight_in_throughput_mode => Time,
    network::nine_domains_of_eight_in_latency_mode => Nothing,
    network::a_host_that_is_cut_off_is_named => Nothing,
    network::one_dropped_write_is_an_error_on_every_rank => Nothing,
    network::a_forwarder_is_lost => Nothing,
    network::a_rank_that_is_masked_in_a_call_takes_no_wrong_row => Nothing,
    network::damaged_writes_stay_within_bounds => Nothing,
    network::many_damaged_writes_stay_within_bounds => Time,
    early::only_a_presummed_combine_after_its_dispatch_takes_one_trip => Nothing,
    early::a_slow_first_request_is_not_overtaken_in_its_frame => Nothing,
    early::ranks_that_differ_as_they_may_get_the_right_sums => Nothing,
    early::ranks_that_differ_as_they_may_get_the_right_sums_at_every_size => Time,
    early::a_rank_that_goes_wrong_after_a_dispatch_fails_the_combine_everywhere => Nothing,
    early::a_rank_that_is_masked_in_its_combine_changes_no_sum => Nothing,
    replicas::on_34_ranks => Nothing,
    replicas::of_the_most_experts => Nothing,
    replicas::a_rank_is_lost_in_a_transfer => Nothing,
    links::a_chunk_costs_two_fences_however_many_ranks_send => Nothing,
    links::a_batch_has_few_enough_chunks_for_600_fences => Nothing,
    links::a_batch_has_few_enough_chunks_at_72_ranks => Time,
    links::a_batch_of_whole_rows_costs_at_most_600_fences => Time,
    links::sixteen_sms_keep_2_mb_of_compact_rows_in_flight => Nothing,
    links::sixteen_sms_keep_2_mb_in_flight_in_every_layout_and_memory => Time,
    costs::the_throughput_protocol_keeps_its_bounds => Nothing,
    costs::the_low_latency_protocol_keeps_its_bounds => Nothing,
    costs::a_small_decode_call_takes_one_and_a_half_round_trips => Nothing,
};
