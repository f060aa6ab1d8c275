//! Quantization to MXFP8 and NVFP4.

use super::e4m3::{from_e4m3, to_e4m3};
use super::table::Table;
use crate::DType;

const E2M1: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

/// The rows and their scales.
pub fn mxfp8(input: &Table) -> (Table, Table) {
    by_blocks(input, 32, input.columns, |block| {
        let largest = f64::from(largest(block));
        let fits = |exponent: &i32| largest <= 448.0 * 2.0_f64.powi(exponent - 127);
        let (exponent, multiplier) = match (0..254).find(fits).unwrap_or(254) {
            _ if largest.is_nan() => (255, f32::NAN),
            0 => (0, 1.0),
            exponent => (exponent, 2.0_f64.powi(127 - exponent) as f32),
        };
        (block.iter().map(|value| to_e4m3(value * multiplier)).collect(), exponent as u8)
    })
}

/// The rows and their scales.
pub fn nvfp4(input: &Table, global_scale: f32) -> (Table, Table) {
    let tensor_scale = 1.0 / global_scale;
    by_blocks(input, 16, input.columns / 2, move |block| {
        let scale = to_e4m3((largest(block) / 6.0 / tensor_scale).clamp(1.0 / 64.0, 448.0));
        let code = |value: f32| to_e2m1(value * (1.0 / tensor_scale / from_e4m3(scale)));
        (block.chunks(2).map(|pair| code(pair[0]) | code(pair[1]) << 4).collect(), scale)
    })
}

/// `quantize` gives a block's bytes and its scale.
fn by_blocks(
    input: &Table,
    channels: usize,
    row_bytes: usize,
    quantize: impl Fn(&[f32]) -> (Vec<u8>, u8) + Copy + Send + Sync + 'static,
) -> (Table, Table) {
    let source = input.clone();
    let blocks = move |row| source.floats(row).chunks(channels).map(quantize).collect::<Vec<_>>();
    let (values, scales) = (blocks.clone(), blocks);
    let values = Table::new(DType::U8, [input.rows, row_bytes], move |row, bytes| {
        bytes.copy_from_slice(&values(row).into_iter().flat_map(|it| it.0).collect::<Vec<_>>());
    });
    let shape = [input.rows, input.columns.div_ceil(channels)];
    let scales = Table::new(DType::U8, shape, move |row, bytes| {
        bytes.iter_mut().zip(scales(row)).for_each(|(byte, (_, scale))| *byte = scale);
    });
    (values, scales)
}

/// NaN if the block holds one.
fn largest(block: &[f32]) -> f32 {
    block.iter().map(|value| value.abs()).max_by(f32::total_cmp).unwrap_or(0.0)
}

/// The nearest value, and of two the one with an even code.
fn to_e2m1(value: f32) -> u8 {
    if value.is_nan() {
        return 7;
    }
    let rounds_up = |&code: &usize| {
        let middle = E2M1[code].midpoint(E2M1[code + 1]);
        value.abs() > middle || (value.abs() == middle && code % 2 == 1)
    };
    u8::from(value.is_sign_negative()) << 3 | (0..7).take_while(rounds_up).count() as u8
}
