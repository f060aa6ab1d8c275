//! Quantization to e4m3 by blocks of 128 channels.

use super::e4m3::{from_e4m3, to_e4m3};
use super::microscaled;
use super::table::Table;
use crate::{DType, ScaleFormat};

pub const BLOCK: usize = 128;
const LARGEST: f32 = 448.0;

/// What arrives of a row that an FP8 combine sends.
pub(super) fn round_trip(row: &[f32]) -> Vec<f32> {
    let of_block = |block: &[f32]| -> Vec<f32> {
        let (scale, multiplier) = scale_and_multiplier(block, ScaleFormat::F32);
        block.iter().map(|value| from_e4m3(to_e4m3(value * multiplier)) * scale).collect()
    };
    row.chunks(BLOCK).flat_map(of_block).collect()
}

/// The quantized rows of `input`, and their scales.
pub fn quantized(input: &Table, format: ScaleFormat) -> (Table, Table) {
    match format {
        ScaleFormat::Mxfp8 => return microscaled::mxfp8(input),
        ScaleFormat::Nvfp4 => return microscaled::nvfp4(input, 1.0),
        ScaleFormat::F32 | ScaleFormat::PowerOfTwo | ScaleFormat::Ue8m0 => {}
    }
    let source = input.clone();
    let data = Table::new(DType::U8, input.shape(), move |row, bytes| {
        for (block, bytes) in source.floats(row).chunks(BLOCK).zip(bytes.chunks_mut(BLOCK)) {
            let (_, multiplier) = scale_and_multiplier(block, format);
            for (value, byte) in block.iter().zip(bytes) {
                *byte = to_e4m3(value * multiplier);
            }
        }
    });

    let (source, blocks) = (input.clone(), input.columns.div_ceil(BLOCK));
    let scales_of = move |row| -> Vec<f32> {
        source
            .floats(row)
            .chunks(BLOCK)
            .map(|block| scale_and_multiplier(block, format).0)
            .collect()
    };
    let scales = if format == ScaleFormat::Ue8m0 {
        Table::new(DType::I32, [input.rows, blocks.div_ceil(4)], move |row, bytes| {
            bytes.fill(0);
            for (byte, scale) in bytes.iter_mut().zip(scales_of(row)) {
                *byte = (scale.to_bits() >> 23) as u8;
            }
        })
    } else {
        Table::from_floats(DType::F32, [input.rows, blocks], scales_of)
    };
    (data, scales)
}

fn scale_and_multiplier(block: &[f32], format: ScaleFormat) -> (f32, f32) {
    // `f32::max` ignores a NaN, so that one NaN does not spoil its block's scale.
    let largest = block.iter().fold(1e-4_f32, |largest, value| largest.max(value.abs()));
    let scale = largest * (1.0 / LARGEST);
    if format == ScaleFormat::F32 {
        return (scale, LARGEST / largest);
    }
    let mut power = 2.0_f32.powi(-30);
    while power < scale {
        power *= 2.0;
    }
    (power, 1.0 / power)
}
