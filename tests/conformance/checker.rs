//! The oracle against results worked out on paper, and the checks against results known to be bad.

use ferro_ep::{Balance, DType, Memory, ScaleFormat, View, ViewMut, bf16};

use crate::harness::{EXPERT_MAJOR, Guarded, Prepared, RankFixture, Step, TestConfig};
use ferro_ep::reference::noise::Seed;
use ferro_ep::reference::placement::{Layout, Placement, Routes};
use ferro_ep::reference::sum::{self, Recipe};
use ferro_ep::reference::table::Table;
use ferro_ep::reference::{fp8, replicas, verify};

/// Rank 0 has experts 0 and 1, and rank 1 has expert 2.
fn two_ranks() -> Routes {
    let ids = vec![vec![2, 0, 1, 0], vec![-1, 1]];
    Routes { experts: 3, topk: 2, ids, weights: vec![vec![0.5, 2.0, 1.0, 1.0], vec![9.0, 3.0]] }
}

fn column(values: &[f32]) -> Table {
    Table::from_values(values.iter().copied().map(bf16::from_f32).collect(), 1)
}

fn values(table: &Table) -> Vec<f32> {
    (0..table.rows).flat_map(|row| table.floats(row)).collect()
}

pub fn the_oracle_orders_rows() {
    let tokens = vec![column(&[10.0, 11.0]), column(&[20.0])];
    let compact = Placement::new(two_ranks(), Layout::Compact);
    assert_eq!(values(&compact.dispatched(0, tokens.clone())), [10.0, 11.0, 20.0]);
    assert_eq!(compact.received_slots(0, 0), [(-1, 0.0), (0, 2.0)]);
    assert_eq!(compact.remote_rows(), 2);

    let aligned = Placement::new(two_ranks(), Layout::ExpertMajor { alignment: 3, capacity: None });
    assert_eq!(values(&aligned.dispatched(0, tokens.clone())), [10.0, 11.0, 0.0, 11.0, 20.0, 0.0]);
    assert_eq!(values(&aligned.dispatched(1, tokens)), [10.0, 0.0, 0.0]);
    assert_eq!(aligned.inboxes[0].expert_offsets, [3, 6]);
}

pub fn the_oracle_rounds_a_ranks_own_sum_unless_it_travels_unsummed() {
    let placement = Placement::new(two_ranks(), EXPERT_MAJOR);
    let rows = vec![column(&[3.0, 256.0, 1.0, 5.0]), column(&[8.0])];
    let combined = |unsummed| {
        let weights = Some(placement.routes.weights[0].clone());
        let recipe =
            Recipe { weights, unsummed, biases: vec![column(&[0.0, 1.0])], ..Recipe::default() };
        values(&sum::combined(&placement, 0, rows.clone(), recipe))
    };
    // 257 lies between two bf16 values, and rounds down each time.
    assert_eq!(combined(false), [10.0, 256.0]);
    assert_eq!(combined(true), [10.0, 258.0]);
}

/// Three ranks of one expert each, with loads of 7, 2 and 0.
pub fn the_oracle_plans_replicas() {
    let routes = Seed(0).routes(vec![vec![0, 0, 1], vec![0, -1, 0, 0], vec![1, 0, 0]], 3, 1);
    let plan =
        |min_rows| replicas::planned(routes.clone(), Balance::Near { min_rows }, 1, &[0; 3], None);
    assert_eq!(plan(None).mappings[0], [-1, 0, 0]);
    assert_eq!(plan(None).physical.ids, [vec![0, 0, 2], vec![0, -1, 3, 5], vec![2, 5, 5]]);
    assert_eq!(plan(Some(2)).mappings[0], [-1, -1, 0]);
    let placed = replicas::placed(&routes, &[1, 0, 2, -1, 0, 1], None);
    assert_eq!(placed.ids, [vec![1, 1, 0], vec![1, -1, 1, 4], vec![5, 4, 4]]);
}

/// The backends are held to the oracle's plans, so this holds for theirs too.
pub fn an_exact_plan_of_replicas_never_exceeds_the_mean() {
    for seed in (0..500).map(Seed) {
        let [ranks, own] = [0, 1].map(|index| 1 + seed.word(index) as usize % 9);
        let slots = |id| vec![id as i64; (seed.nth(2).word(id) % 64).pow(2) as usize / 64];
        let mut ids = vec![Vec::new(); ranks];
        ids[0] = (0..ranks * own).flat_map(slots).collect();
        let (routes, total) = (seed.routes(ids.clone(), ranks * own, 1), ids[0].len());
        let plan = replicas::planned(routes, Balance::Exact, own, &vec![0; ranks], None);
        let loads = Placement::new(plan.physical, EXPERT_MAJOR).row_counts();
        assert_eq!(loads.iter().sum::<usize>(), total);
        assert_eq!(loads.iter().max(), Some(&total.div_ceil(ranks)), "{seed:?}");
    }
}

pub fn the_oracle_quantizes() {
    let input = Table::from_values(vec![896.0, -2.0, f32::NAN, 0.0, 900.0, 4.0, -0.0, 1.0_f32], 4);
    let (data, scales) = fp8::quantized(&input, ScaleFormat::PowerOfTwo);
    assert_eq!(values(&scales), [2.0, 4.0]);
    assert_eq!([data.row(0), data.row(1)], [[0x7e, 0xb8, 0x7f, 0x00], [0x76, 0x38, 0x80, 0x28]]);
    assert_eq!(fp8::quantized(&input, ScaleFormat::Ue8m0).1.row(1), [129, 0, 0, 0]);
}

/// The backends give the oracle's bits, so this holds for them too.
pub fn quantizing_keeps_zeros_and_finite_values() {
    let largest = ferro_ep::bf16::MAX.to_f32();
    let input = Table::from_values(vec![0.0, 0.0, 1e-40, -1e-40, largest, -largest], 2);
    for format in [ScaleFormat::F32, ScaleFormat::PowerOfTwo] {
        let (data, scales) = fp8::quantized(&input, format);
        assert!(values(&scales).iter().all(|scale| scale.is_normal()));
        assert_eq!([data.row(0), data.row(1)], [[0, 0], [0, 0x80]]);
        assert!(data.row(2).iter().all(|byte| (0x70..0x7f).contains(&(byte & 0x7f))));
    }
}

/// Flips `bits` in the byte that lies `offset` after the start of `view`.
fn corrupt(fixture: &mut RankFixture, view: View, offset: u64, bits: u8) {
    let (address, backend) = (view.address() + offset, fixture.buffer.backend());
    // SAFETY: the callers name a byte of a live tensor or of its guard, which nothing else uses.
    let (byte, target) = unsafe {
        let byte = View::from_raw(address, DType::U8, [1, 1], [1, 1], backend);
        (byte, ViewMut::from_view(byte))
    };
    let flipped = [fixture.buffer.read::<u8>(byte).unwrap()[0] ^ bits];
    fixture.buffer.copy(View::from_slice(&flipped, 1).unwrap(), target).unwrap();
}

pub fn one_wrong_bit_is_found_in_any_piece_of_a_large_tensor() {
    TestConfig::HOST.on_threads(1, |rank| {
        rank.with_default(|fixture| {
            let table = Seed(1).table(DType::Bf16, [5000, 1024]).stored().unwrap();
            let tensor = verify::upload(&mut fixture.buffer, &table, Memory::Ordinary).unwrap();
            verify::tensor(&mut fixture.buffer, "it", tensor.view(), &table).unwrap();
            for (row, channel) in [(4999, 1023), (17, 5)] {
                corrupt(fixture, tensor.view(), 2 * (1024 * row + channel), 1);
                let fault = verify::tensor(&mut fixture.buffer, "it", tensor.view(), &table);
                let place = format!("row {row}, channel {channel}:");
                assert!(fault.unwrap_err().to_string().contains(&place));
            }
        });
    });
}

/// Runs a step, damages one of its tensors, and returns what the checks then say.
fn complaint(fixture: &mut RankFixture, tensor: fn(&Prepared) -> &Guarded, offset: u64) -> String {
    let mut prepared = Prepared::new(fixture, &Step { layout: EXPERT_MAJOR, ..Step::default() });
    prepared.run(fixture);
    corrupt(fixture, tensor(&prepared).view(), offset, 0x10);
    let checks = std::panic::AssertUnwindSafe(|| prepared.check_all(fixture));
    *std::panic::catch_unwind(checks).unwrap_err().downcast().unwrap()
}

pub fn the_harness_finds_wrong_rows_changed_inputs_and_stray_writes() {
    TestConfig::HOST.on_threads(1, |rank| {
        rank.with_default(|fixture| {
            let row = 2 * Step::default().hidden as u64;
            let mut assert_found = |tensor, offset, words| {
                let message = complaint(fixture, tensor, offset);
                assert!(message.contains(words), "{message}");
            };
            assert_found(|step| &step.received, 3 * row + 8, "wrong at row 3, channel 4");
            assert_found(|step| &step.combined, 37 * row, "wrote outside combine's output");
            assert_found(|step| &step.tokens, 0, "must not change");
            assert_found(|step| &step.grad_weights, 4 * 5 + 2, "token 1, slot 1");
        });
    });
}

pub fn an_output_that_no_call_wrote_is_wrong() {
    TestConfig::HOST.on_threads(1, |rank| {
        rank.with_default(|fixture| {
            let prepared = Prepared::new(fixture, &Step::default());
            let expected = &prepared.tables.combined;
            let (buffer, shape) = (&mut fixture.buffer, expected.shape());
            let blank = verify::poisoned(buffer, expected.dtype, shape, Memory::Ordinary).unwrap();
            assert!(verify::tensor(buffer, "it", blank.view(), expected).is_err());
            assert!(verify::plan(buffer, &prepared.plan, &prepared.placement).is_err());
        });
    });
}
