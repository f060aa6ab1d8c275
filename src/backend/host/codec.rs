//! Arithmetic on rows, in the kernels' order of operations and with their NaN.

use bytemuck::Pod;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::kernel_args::{self, Scalar};
use crate::protocol::span::Span;

/// Elements that a sum keeps in registers.
const TILE: usize = 64;
const WARP: usize = 32;
const VECTOR_BYTES: usize = 16;

pub(super) trait Float: Pod {
    fn widen(from: &[Self], to: &mut [f32]);
    fn narrow(from: &[f32], to: &mut [Self]);
}

impl Float for bf16 {
    #[inline(always)]
    fn widen(from: &[Self], to: &mut [f32]) {
        for (to, from) in to.iter_mut().zip(from) {
            *to = f32::from_bits(u32::from(from.to_bits()) << 16);
        }
    }

    #[inline(always)]
    fn narrow(from: &[f32], to: &mut [Self]) {
        for (to, from) in to.iter_mut().zip(from) {
            let bits = from.to_bits();
            let nearest = bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16;
            *to = Self::from_bits(if from.is_nan() { 0x7fff } else { nearest as u16 });
        }
    }
}

impl Float for f16 {
    #[inline(always)]
    fn widen(from: &[Self], to: &mut [f32]) {
        from.convert_to_f32_slice(to);
    }

    #[inline(always)]
    fn narrow(from: &[f32], to: &mut [Self]) {
        to.convert_from_f32_slice(from);
        for to in to {
            *to = if to.is_nan() { Self::from_bits(0x7fff) } else { *to };
        }
    }
}

impl Float for f32 {
    #[inline(always)]
    fn widen(from: &[Self], to: &mut [f32]) {
        to.copy_from_slice(from);
    }

    #[inline(always)]
    fn narrow(from: &[f32], to: &mut [Self]) {
        for (to, from) in to.iter_mut().zip(from) {
            *to = canonical(*from);
        }
    }
}

#[inline(always)]
fn canonical(value: f32) -> f32 {
    if value.is_nan() { f32::from_bits(0x7fff_ffff) } else { value }
}

/// Defines `$name`, which runs `$generic` for a scalar type with the CPU's vector instructions.
macro_rules! vectorised {
    ($(#[$doc:meta])* fn $name:ident = $generic:ident($($arg:ident: $type:ty),*) $(-> $out:ty)?) => {
        $(#[$doc])*
        pub(super) fn $name(scalar: Scalar, $($arg: $type),*) $(-> $out)? {
            #[inline(always)]
            fn portable(scalar: Scalar, $($arg: $type),*) $(-> $out)? {
                match scalar {
                    Scalar::Bf16 => $generic::<half::bf16>($($arg),*),
                    Scalar::F16 => $generic::<half::f16>($($arg),*),
                    Scalar::F32 => $generic::<f32>($($arg),*),
                }
            }
            #[cfg(target_arch = "x86_64")]
            if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
                #[target_feature(enable = "avx2,fma")]
                fn wide(scalar: Scalar, $($arg: $type),*) $(-> $out)? {
                    portable(scalar, $($arg),*)
                }
                // SAFETY: the CPU has both features.
                return unsafe { wide(scalar, $($arg),*) };
            }
            portable(scalar, $($arg),*)
        }
    };
}
pub(super) use vectorised;

vectorised! {
    /// Writes the sum of the addends, taken in order.
    fn sum = sum_as(addends: &[Addend<'_>], output: Span<'_>, writer: &Writer)
}
vectorised! {
    /// Returns the dot product of two rows, and multiplies the first by `weight`.
    fn weigh = weigh_as(gradient: Span<'_>, forward: Span<'_>, weight: f32) -> f32
}

pub(super) struct Addend<'a> {
    pub(super) row: Span<'a>,
    pub(super) weight: f32,
}

/// The elements in FP32, followed by zeros.
#[inline(always)]
pub(super) fn widen<T: Float, const N: usize>(from: Span<'_, T>) -> [f32; N] {
    let (mut packed, mut wide) = ([T::zeroed(); N], [0.0; N]);
    from.read(&mut packed[..from.len()]);
    T::widen(&packed, &mut wide);
    wide
}

#[inline(always)]
fn sum_as<T: Float>(addends: &[Addend<'_>], output: Span<'_>, writer: &Writer) {
    #[inline(always)]
    fn tile<T: Float>(addends: &[Addend<'_>], start: usize, output: Span<'_, T>, writer: &Writer) {
        let mut sums = [0.0; TILE];
        for addend in addends {
            let values = widen::<T, TILE>(addend.row.at(0).slice(start..start + output.len()));
            for (sum, value) in sums.iter_mut().zip(values) {
                *sum = addend.weight.mul_add(value, *sum);
            }
        }
        let mut rounded = [T::zeroed(); TILE];
        T::narrow(&sums, &mut rounded);
        // SAFETY: only this thread sees the span.
        writer.copy(unsafe { Span::of(&mut rounded[..output.len()]) }.at(0), output.at(0));
    }

    // Whole tiles come first, so that their loops have a constant length.
    let output = output.at::<T>(0);
    let whole_tiles = output.len() / TILE;
    for index in 0..whole_tiles {
        tile(addends, index * TILE, output.row(index, TILE), writer);
    }
    tile(addends, whole_tiles * TILE, output.slice(whole_tiles * TILE..output.len()), writer);
}

/// The kernel's order: a warp takes as much of the row as fits its shared memory, each lane adds
/// every 32nd vector of that, and a butterfly adds the lanes.
#[inline(always)]
fn weigh_as<T: Float>(gradient: Span<'_>, forward: Span<'_>, weight: f32) -> f32 {
    const PIECE_VECTORS: usize = kernel_args::WARP_SMEM_BYTES as usize / VECTOR_BYTES;
    let (vectors, per_vector) = (gradient.len() / VECTOR_BYTES, VECTOR_BYTES / size_of::<T>());
    let mut total = 0.0;
    for first in (0..vectors).step_by(PIECE_VECTORS) {
        let mut lanes = [0.0_f32; WARP];
        for index in first..vectors.min(first + PIECE_VECTORS) {
            let gradient = gradient.at::<T>(0).row(index, per_vector);
            let left = widen::<T, 8>(gradient);
            let right = widen::<T, 8>(forward.at(0).row(index, per_vector));
            let lane = &mut lanes[(index - first) % WARP];
            *lane = (0..per_vector).fold(*lane, |sum, at| left[at].mul_add(right[at], sum));
            let mut scaled = [T::zeroed(); 8];
            T::narrow(&left.map(|value| value * weight), &mut scaled);
            gradient.write(&scaled[..per_vector]);
        }
        for distance in [16, 8, 4, 2, 1] {
            lanes = std::array::from_fn(|lane| lanes[lane] + lanes[lane ^ distance]);
        }
        total += lanes[0];
    }
    canonical(total)
}

/// Writes outputs. Those too large for the caches bypass them, which saves reading every line
/// before it is overwritten. Such writes are ordered when the writer is dropped.
pub(super) struct Writer {
    streaming: bool,
}

impl Writer {
    pub(super) const CACHED: Self = Self { streaming: false };
    const STREAMING_BYTES: usize = 2 << 20;

    pub(super) fn new(call: &kernel_args::Call) -> Self {
        let bytes = call.header.tokens as usize * call.token_bytes as usize;
        Self { streaming: bytes >= Self::STREAMING_BYTES }
    }

    #[inline(always)]
    pub(super) fn copy(&self, from: Span<'_>, to: Span<'_>) {
        if self.streaming && (to.as_ptr() as usize | to.len()).is_multiple_of(VECTOR_BYTES) {
            stream(from, to);
        } else {
            to.copy_from(from);
        }
    }
}

/// Copies past the caches. `to` is whole, aligned vectors.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn stream(from: Span<'_>, to: Span<'_>) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_stream_si128};
    let vectors = to.len() / VECTOR_BYTES;
    let [from, to] = [from.row(0, to.len()), to].map(|span| span.as_ptr().cast::<__m128i>());
    for index in 0..vectors {
        // SAFETY: both spans have so many vectors, and `Writer::drop` fences before any reader.
        unsafe { _mm_stream_si128(to.add(index), _mm_loadu_si128(from.add(index))) };
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn stream(from: Span<'_>, to: Span<'_>) {
    to.copy_from(from);
}

impl Drop for Writer {
    fn drop(&mut self) {
        #[cfg(target_arch = "x86_64")]
        if self.streaming {
            // SAFETY: every x86-64 CPU has SSE.
            unsafe { std::arch::x86_64::_mm_sfence() };
        }
    }
}
