//! The casts between f32 and e4m3.

use std::sync::LazyLock;

use float8::F8E4M3;

use crate::bf16;

const NAN: u8 = 0x7f;

/// The cast of an f32, by its upper 16 bits. The lower ones can only break a tie, so they are
/// folded into the last bit of the index.
static E4M3: LazyLock<[u8; 1 << 16]> = LazyLock::new(|| {
    std::array::from_fn(|upper| match bf16::from_bits(upper as u16).to_f32() {
        value if value.is_nan() => NAN,
        value => F8E4M3::from_f32(value).to_bits(),
    })
});

pub(super) fn to_e4m3(value: f32) -> u8 {
    let bits = value.to_bits();
    E4M3[usize::from((bits >> 16) as u16 | u16::from(bits as u16 != 0))]
}

pub(super) fn from_e4m3(code: u8) -> f32 {
    if code & NAN == NAN { f32::NAN } else { F8E4M3::from_bits(code).to_f32() }
}
