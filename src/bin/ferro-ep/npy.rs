//! Reads expert ids from a NumPy file.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use npyz::{DType, Deserialize, NpyFile, Order, TypeChar};

use crate::args::MAX_SLOTS;
use crate::failure::{Failure, Result};

const HOW_TO_SAVE: &str = "save the ids with numpy.save";

/// The ids of a file, in row-major order.
pub struct Recording {
    /// The first of three dimensions.
    pub ranks: Option<usize>,
    pub tokens: usize,
    pub topk: usize,
    pub ids: Vec<i64>,
}

impl Recording {
    pub fn read(path: &Path) -> Result<Self> {
        File::open(path)
            .map_err(|error| format!("{error}; check the path given to --routing"))
            .and_then(|file| Self::parse(BufReader::new(file)))
            .map_err(|reason| Failure::new(format_args!("{}: {reason}", path.display())))
    }

    fn parse(mut file: impl BufRead) -> std::result::Result<Self, String> {
        if file.fill_buf().map_err(|error| error.to_string())?.starts_with(b"PK") {
            return Err(format!("this is a zip archive, as from numpy.savez; {HOW_TO_SAVE}"));
        }
        let header = npyz::NpyHeader::from_reader(&mut file)
            .map_err(|error| format!("this is not a .npy file ({error}); {HOW_TO_SAVE}"))?;
        let shape: Vec<usize> = header.shape().iter().map(|&length| length as usize).collect();
        let (ranks, tokens, topk) = match shape[..] {
            [tokens, topk] if topk > 0 => (None, tokens, topk),
            [ranks, tokens, topk] if ranks > 0 && topk > 0 => (Some(ranks), tokens, topk),
            _ => {
                return Err(format!(
                    "the shape is {shape:?}; use [ranks, tokens, topk] or [tokens, topk], \
                     with at least one rank and one slot"
                ));
            }
        };

        let kind = match header.dtype() {
            DType::Plain(scalar) => Some((scalar.type_char(), scalar.size_field() as usize)),
            _ => None,
        };
        let (decode, size): (Decode, usize) = match kind {
            Some((TypeChar::Int, size @ 1)) => (widen::<i8>, size),
            Some((TypeChar::Int, size @ 2)) => (widen::<i16>, size),
            Some((TypeChar::Int, size @ 4)) => (widen::<i32>, size),
            Some((TypeChar::Int, size @ 8)) => (widen::<i64>, size),
            Some((TypeChar::Uint, size @ 1)) => (widen::<u8>, size),
            Some((TypeChar::Uint, size @ 2)) => (widen::<u16>, size),
            Some((TypeChar::Uint, size @ 4)) => (widen::<u32>, size),
            Some((TypeChar::Uint, size @ 8)) => (widen::<u64>, size),
            _ => {
                let dtype = header.dtype().descr();
                return Err(format!("the dtype is {dtype}; use an integer type, such as int32"));
            }
        };
        let slots = shape.iter().fold(1_usize, |slots, &length| slots.saturating_mul(length));
        if slots > MAX_SLOTS {
            return Err(format!(
                "the shape {shape:?} holds over {MAX_SLOTS} ids; save fewer tokens"
            ));
        }
        let (needed, mut data) = (slots * size, Vec::new());
        file.take(needed as u64).read_to_end(&mut data).map_err(|error| error.to_string())?;
        if data.len() < needed {
            return Err(format!(
                "the file is truncated: {} bytes of data do not fill the shape {shape:?}; \
                 save or copy it again",
                data.len()
            ));
        }

        let order = header.order();
        let mut ids = decode(NpyFile::with_header(header, &data[..]))?;
        if order == Order::Fortran {
            let ranks = ranks.unwrap_or(1);
            let stored_at = |index: usize| {
                let (rank, token, slot) =
                    (index / topk / tokens, index / topk % tokens, index % topk);
                rank + ranks * (token + tokens * slot)
            };
            ids = (0..ids.len()).map(|index| ids[stored_at(index)]).collect();
        }
        Ok(Self { ranks, tokens, topk, ids })
    }

    /// Gives each of `ranks` ranks consecutive tokens, and the first ranks one more if need be.
    pub fn deal(&self, ranks: usize) -> Vec<Vec<i64>> {
        let mut remaining = &self.ids[..];
        let take = |ranks_left: usize| {
            let tokens = (remaining.len() / self.topk).div_ceil(ranks_left);
            remaining.split_off(..tokens * self.topk).unwrap_or_default().to_vec()
        };
        (1..=ranks).rev().map(take).collect()
    }
}

type Decode = fn(NpyFile<&[u8]>) -> std::result::Result<Vec<i64>, String>;

fn widen<T: Deserialize + Into<i128>>(
    file: NpyFile<&[u8]>,
) -> std::result::Result<Vec<i64>, String> {
    let narrow = |id: T| {
        let id: i128 = id.into();
        let too_large = |_| format!("the id {id} names no expert; save -1 in a signed type");
        i64::try_from(id).map_err(too_large)
    };
    file.into_vec::<T>().map_err(|error| error.to_string())?.into_iter().map(narrow).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(descr: &str, fortran_order: &str, shape: &str, data: &[u8]) -> Recording {
        let header =
            format!("{{'descr': '{descr}', 'fortran_order': {fortran_order}, 'shape': {shape}}}\n");
        let length = (header.len() as u16).to_le_bytes();
        let file = [b"\x93NUMPY\x01\x00", &length[..], header.as_bytes(), data].concat();
        Recording::parse(&file[..]).unwrap()
    }

    #[test]
    fn fortran_order_becomes_row_major() {
        let stored = [0, 6, 2, 8, 4, 10, 1, 7, 3, 9, 5, 11];
        assert_eq!(parse("|u1", "True", "(2, 3, 2)", &stored).ids, (0..12).collect::<Vec<_>>());
        assert_eq!(parse("|u1", "True", "(2, 3)", &[0, 3, 1, 4, 2, 5]).ids, [0, 1, 2, 3, 4, 5]);
    }

    #[test]
    fn byte_order_and_sign_are_honoured() {
        assert_eq!(parse(">i2", "False", "(1, 2)", &[1, 2, 255, 255]).ids, [258, -1]);
        assert_eq!(parse("<u2", "False", "(1, 2)", &[1, 2, 255, 255]).ids, [513, 65_535]);
    }

    #[test]
    fn the_first_ranks_are_dealt_the_spare_tokens() {
        let hands = parse("|i1", "False", "(4, 2)", &[0, 1, 2, 3, 4, 5, 6, 7]).deal(3);
        assert_eq!(hands, [vec![0, 1, 2, 3], vec![4, 5], vec![6, 7]]);
    }
}
