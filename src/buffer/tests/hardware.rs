//! What set-up requires of the driver, the GPUs and their links.

use super::*;
use crate::sys::cuda::testing::fake::Launched;
use crate::{DType, Memory, PlanSpec, Routing};

#[test]
#[cfg_attr(no_kernels, ignore = "needs a build with kernels")]
fn a_driver_that_is_too_old_for_the_kernels_is_named_with_both_versions() {
    let old = Machine { old_driver: true, ..Machine::default() };
    let built_with = concat!("built with CUDA ", env!("FERRO_EP_NVCC_VERSION"));
    let phrases = ["supports CUDA 11.8", built_with, "install a driver", "CUDA_HOME"];
    assert_refused([Machine::default(), old], small(), &phrases);
}

#[test]
fn a_new_driver_is_not_blamed_for_kernels_that_it_cannot_load() {
    let cluster = Cluster::of([Machine::default()]);
    cluster.processes[0].fail("cuModuleLoadData", 0, 209);
    let error = set_up(&cluster, &small(), |_| ()).remove(0).unwrap_err();
    assert_says(&error, &["NO_BINARY_FOR_GPU", "FERRO_EP_CUDA_ARCHS"]);
}

#[test]
fn the_buffers_of_a_context_share_their_kernels_until_the_last_is_closed() {
    let cluster = Cluster::of([Machine::default()]);
    let loads = || cluster.processes[0].count("cuModuleLoadData");
    cluster.launch(|group| {
        let new = || Buffer::new(group, &small().build().unwrap()).unwrap();
        let (first, modules) = (new(), loads());
        let second = new();
        first.close(group).unwrap();
        new().close(group).unwrap();
        assert!(modules > 0 && loads() == modules, "{} loads of {modules} modules", loads());
        second.close(group).unwrap();
        new().close(group).unwrap();
        assert_eq!(loads(), 2 * modules);
    });
}

fn masking() -> ConfigBuilder {
    small().mask_missing(true)
}

#[test]
fn masking_between_processes_needs_fd_handles_or_consent() {
    let kinds =
        set_up(&Cluster::of(vec![Machine::in_rack(0); 2]), &masking(), |it| it.handle_kind());
    assert!(kinds.into_iter().all(|kind| kind.unwrap() == HandleKind::Fd));

    let rack = || [0, 1].map(Machine::in_rack);
    assert_refused(rack(), masking(), &["fabric handles", "mask_with_any_handle"]);
    assert_works(rack(), masking().mask_with_any_handle(true));

    let legacy = || masking().handle(HandleKind::Legacy);
    assert_refused(vec![Machine::default(); 2], legacy(), &["legacy handles"]);
    assert_works([Machine::default()], legacy());
}

#[test]
fn masking_needs_atomics_whether_or_not_a_rank_sees_the_other_gpu() {
    for visible in [[&[0, 1][..], &[0, 1]], [&[0], &[1]]] {
        let host = |machine: Machine| visible.map(|gpus| machine.clone().seeing(gpus.to_vec()));
        let pcie = || host(Machine { native_atomics: false, ..Machine::default() });
        assert_refused(pcie(), masking(), &["atomic operations", "their link has none"]);
        assert_works(pcie(), small());
        assert_works(host(Machine::default()), masking());
    }
    let blind = |gpu| Machine {
        has_nvml: false,
        native_atomics: false,
        ..Machine::default().seeing([gpu])
    };
    assert_refused([0, 1].map(blind), masking(), &["unknown", "libnvidia-ml"]);
    assert_works([0, 0].map(blind), masking());
}

#[test]
fn kernels_start_in_pairs_only_as_an_even_grid_on_a_hopper_of_their_own() {
    let dispatch = |buffer: &mut Buffer| {
        let mut plan = buffer.plan(PlanSpec::expert_major(2, 1))?;
        let mut alloc = |shape, dtype| buffer.alloc(shape, dtype, Memory::Ordinary);
        let (ids, tokens) = (alloc([1, 1], DType::I32)?, alloc([1, 8], DType::Bf16)?);
        let mut rows = alloc([2, 8], DType::Bf16)?;
        buffer.dispatch(&mut plan, Routing::new(ids.view()), tokens.view(), rows.view_mut())
    };
    for (compute_major, gpus, sms, is_remote, in_pairs) in [
        (9, [0, 1], 16, true, true),
        (10, [0, 1], 2, true, true),
        (9, [0, 1], 3, true, false),
        (9, [0, 0], 16, true, false),
        (8, [0, 1], 16, false, false),
    ] {
        for mode in [Mode::Throughput, Mode::Latency] {
            let machine = |gpu| Machine { compute_major, ..Machine::default().seeing([gpu]) };
            let cluster = Cluster::of(gpus.map(machine));
            // A smaller batch would not take all its SMs.
            let large_enough = Config::builder(128, 8, 1);
            for outcome in set_up(&cluster, &large_enough.sms(sms).mode(mode), dispatch) {
                outcome.unwrap().unwrap();
            }
            let expected = Launched { is_remote, in_pairs, is_urgent: true };
            assert_eq!(cluster.processes[0].last_launch(), Some(expected), "{sms} SMs of {gpus:?}");
        }
    }
}

fn mps_clients(count: usize, sms: i32) -> Vec<Machine> {
    vec![Machine { mps_sms: Some(sms), ..Machine::default() }; count]
}

#[test]
fn an_mps_limit_applies_to_each_process_and_not_to_their_sum() {
    for (limit, asked, expected) in [(16, Some(16), 16), (16, None, 16), (6, None, 6)] {
        let look = |buffer: &mut Buffer| (buffer.sms(), buffer.set_sms(1000));
        for found in set_up(&Cluster::of(mps_clients(8, limit)), &small().sms(asked), look) {
            assert_eq!(found.unwrap(), (Some(expected), Some(expected)));
        }
    }
    assert_refused(mps_clients(2, 16), small().sms(17), &["17 SMs", "MPS limits to 16"]);
    assert_refused(mps_clients(3, 66), small().sms(66), &["198 SMs of a GPU that has 132"]);
}
