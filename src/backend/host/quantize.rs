//! Quantization, in the order of operations of `csrc/common/quantize.cuh`, and the sums of an FP8
//! combine, as in `csrc/copy/fp8_sums.cuh`.

use super::codec::{Addend, Float, vectorised, widen};
use crate::kernel_args::{self, Quantize, Scalar};
use crate::protocol::span::Span;

const FP8_BLOCK: usize = kernel_args::FP8_BLOCK as usize;
const MXFP8_BLOCK: usize = kernel_args::MXFP8_BLOCK as usize;
const NVFP4_BLOCK: usize = kernel_args::NVFP4_BLOCK as usize;
const FP8_MAX: f32 = 448.0;
const FP4_MAX: f32 = 6.0;
const LEAST_AMAX: f32 = 1e-4;

/// A format, with the global scale that NVFP4 uses.
#[derive(Clone, Copy)]
pub(super) struct Format(pub(super) Quantize, pub(super) f32);

vectorised! {
    /// Writes a row's quantized values and their blocks' scales.
    fn quantize = quantize_as(format: Format, row: Span<'_>, values: &mut [u8], scales: &mut [u8])
}
vectorised! {
    /// Writes the sum of the addends as an FP8 row.
    fn sum_to_fp8 = sum_to_fp8_as(addends: &[Addend<'_>], channels: usize, output: Span<'_>)
}
vectorised! {
    /// Writes the sum of the biases and of FP8 rows.
    fn sum_from_fp8 = sum_from_fp8_as(biases: &[Addend<'_>], rows: &[Addend<'_>], output: Span<'_>)
}

/// The block of `N` channels that has `index`, followed by zeros if the row ends in it.
#[inline(always)]
fn block<T: Float, const N: usize>(row: Span<'_>, index: usize) -> [f32; N] {
    let row = row.at::<T>(0);
    widen(row.slice(index * N..row.len().min((index + 1) * N)))
}

#[inline(always)]
fn quantize_as<T: Float>(format: Format, row: Span<'_>, values: &mut [u8], scales: &mut [u8]) {
    match format {
        Format(Quantize::Off, _) => {}
        Format(Quantize::Mxfp8, _) => {
            for (index, values) in values.chunks_mut(MXFP8_BLOCK).enumerate() {
                scales[index] = to_mxfp8(block::<T, _>(row, index), values);
            }
        }
        Format(Quantize::Nvfp4, global_scale) => {
            for (index, values) in values.chunks_mut(NVFP4_BLOCK / 2).enumerate() {
                scales[index] = to_nvfp4(block::<T, _>(row, index), global_scale, values);
            }
        }
        Format(format @ (Quantize::F32 | Quantize::PowerOfTwo | Quantize::Ue8m0), _) => {
            for (index, values) in values.chunks_mut(FP8_BLOCK).enumerate() {
                let scale = to_fp8(block::<T, _>(row, index), format == Quantize::F32, values);
                if format == Quantize::Ue8m0 {
                    scales[index] = (scale.to_bits() >> 23) as u8;
                } else {
                    scales[4 * index..][..4].copy_from_slice(&scale.to_ne_bytes());
                }
            }
        }
    }
}

/// Returns the scale, which is rounded up to a power of two unless it `is_exact`.
#[inline(always)]
fn to_fp8(block: [f32; FP8_BLOCK], is_exact: bool, values: &mut [u8]) -> f32 {
    let magnitudes = block.iter().map(|value| if value.is_nan() { 0 } else { magnitude(value) });
    let amax = f32::from_bits(magnitudes.fold(LEAST_AMAX.to_bits(), u32::max));
    let exact = amax * (1.0 / FP8_MAX);
    let exponent = (exact.to_bits() + 0x7f_ffff) >> 23;
    let (scale, multiplier) = match is_exact {
        true => (exact, FP8_MAX / amax),
        false => (power_of_two(exponent), power_of_two(254_u32.saturating_sub(exponent))),
    };
    values.iter_mut().zip(block).for_each(|(byte, value)| *byte = to_e4m3(value * multiplier));
    scale
}

#[inline(always)]
fn to_mxfp8(block: [f32; MXFP8_BLOCK], values: &mut [u8]) -> u8 {
    let amax = largest_or_nan(&block);
    // 448 is 1.75 times 2^8, so the sum carries into the exponent if the mantissa is larger.
    let (exponent, multiplier) = match ((amax.to_bits() + 0x1f_ffff) >> 23).saturating_sub(8) {
        _ if amax.is_nan() => (255, amax),
        _ if amax.is_infinite() => (254, f32::MIN_POSITIVE / 2.0),
        0 => (0, 1.0),
        exponent => (exponent, power_of_two(254 - exponent)),
    };
    values.iter_mut().zip(block).for_each(|(byte, value)| *byte = to_e4m3(value * multiplier));
    exponent as u8
}

#[inline(always)]
fn to_nvfp4(block: [f32; NVFP4_BLOCK], global_scale: f32, values: &mut [u8]) -> u8 {
    let tensor_scale = 1.0 / global_scale;
    let scale =
        to_e4m3((largest_or_nan(&block) / FP4_MAX / tensor_scale).clamp(1.0 / 64.0, FP8_MAX));
    let multiplier = 1.0 / tensor_scale / from_e4m3(scale);
    for (byte, [low, high]) in values.iter_mut().zip(block.as_chunks().0) {
        *byte = to_e2m1(low * multiplier) | to_e2m1(high * multiplier) << 4;
    }
    scale
}

#[inline(always)]
fn add_to<T: Float>(sums: &mut [f32; FP8_BLOCK], addends: &[Addend<'_>], index: usize) {
    for addend in addends {
        for (sum, value) in sums.iter_mut().zip(block::<T, FP8_BLOCK>(addend.row, index)) {
            *sum = addend.weight.mul_add(value, *sum);
        }
    }
}

#[inline(always)]
fn sum_to_fp8_as<T: Float>(addends: &[Addend<'_>], channels: usize, output: Span<'_>) {
    for (index, start) in (0..channels).step_by(FP8_BLOCK).enumerate() {
        let (mut sums, mut values) = ([0.0; FP8_BLOCK], [0; FP8_BLOCK]);
        let count = FP8_BLOCK.min(channels - start);
        add_to::<T>(&mut sums, addends, index);
        output.at(channels).set(index, to_fp8(sums, true, &mut values));
        output.slice(start..start + count).write(&values[..count]);
    }
}

#[inline(always)]
fn sum_from_fp8_as<T: Float>(biases: &[Addend<'_>], rows: &[Addend<'_>], output: Span<'_>) {
    let output = output.at::<T>(0);
    for (index, start) in (0..output.len()).step_by(FP8_BLOCK).enumerate() {
        let (mut sums, mut values) = ([0.0; FP8_BLOCK], [0; FP8_BLOCK]);
        let count = FP8_BLOCK.min(output.len() - start);
        add_to::<T>(&mut sums, biases, index);
        for Addend { row, weight } in rows {
            let scale: f32 = row.at(output.len()).get(index);
            row.slice(start..start + count).read(&mut values[..count]);
            for (sum, value) in sums.iter_mut().zip(values) {
                *sum = weight.mul_add(from_e4m3(value) * scale, *sum);
            }
        }
        let mut rounded = [T::zeroed(); FP8_BLOCK];
        T::narrow(&sums, &mut rounded);
        output.slice(start..start + count).write(&rounded[..count]);
    }
}

#[inline(always)]
fn magnitude(value: &f32) -> u32 {
    value.abs().to_bits()
}

#[inline(always)]
fn largest_or_nan(block: &[f32]) -> f32 {
    f32::from_bits(block.iter().map(magnitude).fold(0, u32::max))
}

#[inline(always)]
fn power_of_two(biased_exponent: u32) -> f32 {
    f32::from_bits(biased_exponent << 23)
}

/// To nearest and saturating. Free of branches, so that the loop around it vectorises.
#[inline(always)]
fn to_e4m3(value: f32) -> u8 {
    /// Its last place is worth e4m3's smallest subnormal, so adding it rounds to one.
    const SUBNORMAL_ROUNDER: f32 = 16_384.0;
    const LEAST_NORMAL: f32 = 1.0 / 64.0;
    let magnitude = value.abs().min(FP8_MAX);
    let bits = magnitude.to_bits();
    let normal = ((bits + 0x7_ffff + (bits >> 20 & 1)) >> 20).wrapping_sub((127 - 7) << 3);
    let subnormal = (magnitude + SUBNORMAL_ROUNDER).to_bits();
    let code = if magnitude < LEAST_NORMAL { subnormal } else { normal };
    if value.is_nan() { 0x7f } else { (value.to_bits() >> 24 & 0x80 | code & 0x7f) as u8 }
}

#[inline(always)]
fn from_e4m3(code: u8) -> f32 {
    // As a half, the same bits are worth 1/256 as much, if they are subnormal too.
    let half = half::f16::from_bits(u16::from(code & 0x80) << 8 | u16::from(code & 0x7f) << 7);
    if code & 0x7f == 0x7f { f32::NAN } else { half.to_f32() * 256.0 }
}

/// To nearest and saturating. A NaN gives 6, since e2m1 has none.
#[inline(always)]
fn to_e2m1(value: f32) -> u8 {
    const SUBNORMAL_ROUNDER: f32 = 4_194_304.0;
    let magnitude = if value.is_nan() { FP4_MAX } else { value.abs().min(FP4_MAX) };
    let bits = magnitude.to_bits();
    let normal = ((bits + 0x1f_ffff + (bits >> 22 & 1)) >> 22).wrapping_sub(126 << 1);
    let code = if magnitude < 1.0 { (magnitude + SUBNORMAL_ROUNDER).to_bits() } else { normal };
    u8::from(value.is_sign_negative() && !value.is_nan()) << 3 | code as u8 & 7
}
