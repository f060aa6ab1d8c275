//! What is particular to several NVLink domains.

use std::time::Duration;

use ferro_ep::memory::{HeapOptions, Location, SymmetricHeap, Topology};
use ferro_ep::{Buffer, DType, Error, Mode, Network, PlanSpec, Routing, ScaleFormat};

use crate::harness::{
    Call, EXPERT_MAJOR, LAYOUTS, Pattern, Payload, Prepared, Rank, Step, Strides, Weighting,
    assert_says,
};

/// The smallest staging memory holds only a few tokens, so a call reuses it many times.
pub fn a_chunk_at_a_time(rank: Rank) {
    let step = Step {
        tokens: vec![90, 0, 41],
        hidden: 1024,
        pattern: Pattern::Masked(2),
        biases: 2,
        ..Step::default()
    };
    let payload = Payload::Quantized { format: ScaleFormat::F32, to: Strides::ColumnMajor };
    rank.with(rank.config(90, 1024, 4).ring_bytes(0), |fixture| {
        assert!(fixture.buffer.domains().contains(&1));
        Step { dtype: DType::F32, ..step.clone() }.run_every_way(fixture);
        Step { layout: EXPERT_MAJOR, payload, weighting: Weighting::OfCall, ..step.clone() }
            .run(fixture);
    });
}

pub fn the_group_has_no_latency_mode_and_no_masks(rank: Rank) {
    rank.with(rank.config(64, 272, 4).mode(Mode::Latency), |fixture| {
        assert_eq!(fixture.buffer.mode(), Mode::Throughput);
        assert_says(
            fixture.buffer.mask((rank.index() + 1) % rank.count()),
            &["NVLink domains", "new buffer"],
        );
        assert_says(fixture.buffer.regroup(rank.group), &["NVLink domains"]);
        Step { layout: EXPERT_MAJOR, ..Step::default() }.run(fixture);
    });
}

/// The oracle fixes the bits of every output but the weights' gradient, which it only bounds.
pub fn both_carriers_give_the_same_bits(rank: Rank) {
    let step = Step { layout: LAYOUTS[1], hidden: 1024, biases: 1, ..Step::default() };
    let [first, second] = [Network::Libfabric, Network::Group].map(|network| {
        rank.with(rank.config(64, 1024, 4).network(network), |fixture| {
            assert_eq!(fixture.buffer.network().unwrap().network, network);
            let mut prepared = Prepared::new(fixture, &step);
            prepared.run(fixture);
            [&prepared.combined, &prepared.grad_weights].map(|it| it.read(fixture, "an output"))
        })
    });
    assert!(first == second);
}

/// As when a host dies. The ranks of the first domain stay away, and the others route on.
pub fn a_whole_domain_is_masked(rank: Rank) {
    let config = rank.config(64, 272, 4).timeout(Duration::from_millis(1000));
    rank.with(config.mask_missing(true).mask_with_any_handle(true), |fixture| {
        let domains = fixture.buffer.domains().to_vec();
        let lost: Vec<_> = (0..rank.count()).filter(|&rank| domains[rank] == 0).collect();
        let is_lost = lost.contains(&rank.index());
        let step = Step { layout: EXPERT_MAJOR, ..Step::default() };
        let mut prepared = Prepared::new(fixture, &step);
        prepared.run_call(fixture, Call::Dispatch);
        prepared.lose_addends_of(fixture, &lost);
        for attends in [!is_lost, is_lost] {
            let outcome = fixture.run_collective(|buffer| match attends {
                true => prepared.enqueue(buffer, Call::Combine),
                false => Ok(()),
            });
            let is_refused = matches!(outcome, Err(Error::Masked { .. }));
            assert!(if attends && is_lost { is_refused } else { outcome.is_ok() }, "{outcome:?}");
        }
        if !is_lost {
            prepared.check(fixture, Call::Combine);
            assert_eq!(fixture.buffer.masked_ranks().unwrap(), lost);
        }
        fixture.buffer.regroup(rank.group).unwrap();
        step.run(fixture);
    });
}

pub fn a_dispatch_that_cannot_be_split_warns_once(rank: Rank) {
    let step = Step { layout: EXPERT_MAJOR, ..Step::default() };
    for (ring_bytes, warnings) in [(None, 0), (Some(0), 1)] {
        let config = rank.config(64, 272, 4);
        rank.with(ring_bytes.into_iter().fold(config, |it, n| it.ring_bytes(n)), |fixture| {
            let at_set_up = fixture.buffer.warnings().len();
            let mut prepared = Prepared::new(fixture, &step);
            for call in [Call::Dispatch, Call::Combine, Call::Dispatch] {
                let outcome = fixture.run_collective(|buffer| {
                    prepared.start(buffer, call).and_then(|pending| buffer.finish(pending))
                });
                outcome.unwrap();
                prepared.check(fixture, call);
            }
            let added = &fixture.buffer.warnings()[at_set_up..];
            assert_eq!(added.len(), warnings, "{added:?}");
            assert!(added.iter().all(|warning| warning.contains("split dispatch")));
        });
    }
}

pub fn a_buffer_for_prefill_splits_no_call_and_warns_once(rank: Rank) {
    rank.with(rank.config(300, 272, 4).mode(None).ring_bytes(8 << 20), |fixture| {
        let at_set_up = fixture.buffer.warnings().len();
        let mut prepared = Prepared::new(fixture, &Step::default());
        let spec = prepared.placement.spec(rank.index()).common_max_tokens(64);
        prepared.plan = fixture.buffer.plan(spec).unwrap();
        for call in [Call::Dispatch, Call::Combine] {
            // A call that was really split would have no result without its receive phase.
            fixture.run_collective(|buffer| prepared.start(buffer, call).map(drop)).unwrap();
            prepared.check(fixture, call);
        }
        let added = &fixture.buffer.warnings()[at_set_up..];
        assert!(matches!(added, [warning] if warning.contains("latency mode")), "{added:?}");
    });
}

/// A rank forwards for others only in its own kernels, and must not hold them up in a later call.
pub fn ranks_finish_in_different_orders(rank: Rank) {
    rank.with(rank.config(64, 272, 4), |fixture| {
        let [mut first, mut second] = [1, 2].map(|seed| {
            Prepared::new(fixture, &Step { layout: EXPERT_MAJOR, seed, ..Step::default() })
        });
        for (round, call) in [Call::Dispatch, Call::Dispatch, Call::Combine].into_iter().enumerate()
        {
            let outcome = fixture.run_collective(|buffer| {
                let earlier = first.start(buffer, Call::Dispatch)?;
                if (rank.index() + round).is_multiple_of(3) {
                    buffer.finish(earlier)?;
                    return second.enqueue(buffer, call);
                }
                let later = second.start(buffer, call)?;
                buffer.finish(later).and_then(|()| buffer.finish(earlier))
            });
            outcome.unwrap();
            for (prepared, call) in [(&first, Call::Dispatch), (&second, call)] {
                prepared.check(fixture, call);
                prepared.poison_outputs(fixture);
            }
        }
    });
}

/// A heap that was sized for the window of one domain still makes a buffer.
pub fn a_heap_without_room_for_mailboxes_takes_the_group(rank: Rank) {
    let config = rank.config(1, 8, 1).heap_bytes(0).network(None);
    let buffer = rank.buffer(config.clone().topology(Topology::Real));
    let mut options = HeapOptions::default();
    (options.bytes, options.topology) = (buffer.staging_bytes(), Topology::NoLocal);
    buffer.close(rank.group).unwrap();
    let heap = SymmetricHeap::new(rank.group, &Location::Host, &options).unwrap();
    let _rest = heap.alloc(heap.bytes() - options.bytes.next_multiple_of(512)).unwrap();

    let mut buffer = Buffer::with_heap(rank.group, &config.build().unwrap(), heap).unwrap();
    assert_eq!(buffer.network().unwrap().network, Network::Group);
    assert!(buffer.warnings()[0].contains("the heap lacks"), "{:?}", buffer.warnings());
    let mut plan = buffer.plan(PlanSpec::compact(rank.count(), 1)).unwrap();
    let ids = ferro_ep::View::from_slice(&[0_i32], 1).unwrap();
    buffer.route(&mut plan, Routing::new(ids)).unwrap();
    let rows = buffer.counts(&plan).unwrap().rows;
    assert_eq!(rows, if rank.index() == 0 { rank.count() } else { 0 });
    buffer.close(rank.group).unwrap();
}
