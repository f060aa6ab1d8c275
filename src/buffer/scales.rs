//! Checks the scales of a dispatch, and describes them in its [`Call`].

use super::Buffer;
use super::calls::{capacity, scalar_of};
use super::checks::{ROW_ALIGNMENT, has_dtype, has_shape, is_contiguous};
use crate::api::arguments::{Input, Output, ScaleFormat, ScaleOrder};
use crate::api::config::within;
use crate::api::view::{DType, View};
use crate::error::{Error, Result};
use crate::kernel_args::{self, Call, Quantize, Scales};

const OUTPUT: &str = "the output's scales";
const WORD: usize = size_of::<u32>();

impl Buffer {
    /// Returns the bytes of a row's scales.
    pub(super) fn set_scales(
        &self,
        call: &mut Call,
        input: &Input<'_>,
        output: Option<View<'_>>,
        order: ScaleOrder,
    ) -> Result<usize> {
        self.set_quantization(call, input)?;
        let sent = match input.quantize {
            Some(format) => Some(format.layout(input.data.columns)),
            None => input.scales.map(|scales| (scales.dtype, scales.columns)),
        };
        let ((dtype, columns), output) = match (sent, output) {
            (None, None) => return Ok(0),
            (Some(sent), Some(output)) => (sent, output),
            _ => {
                return Err(Error::invalid(
                    "only one side of the dispatch has scales",
                    "use Output::scaled exactly when the input is scaled or quantized",
                ));
            }
        };
        has_dtype(OUTPUT, &output, &[dtype])?;
        let output = match order {
            ScaleOrder::ByExpert => first_expert_scales(&call.plan, output, columns)?,
            ScaleOrder::Strided | ScaleOrder::Tiled => output,
        };
        has_shape(OUTPUT, &output, [output.rows, columns])?;
        within("the size of one scale in bytes", dtype.size(), 1, WORD)?;
        let (row_bytes, most) = (output.row_bytes(), kernel_args::WARP_SMEM_BYTES as usize);
        within("the size of a row's scales in bytes", row_bytes, 1, most)?;
        self.check_usable(OUTPUT, &output)?;
        if let Some(scales) = &input.scales {
            has_shape("the input's scales", scales, [input.data.rows, columns])?;
            self.check_usable("the input's scales", scales)?;
        }

        let is_in_words = |view: &View<'_>| {
            view.is_contiguous() && (view.address as usize | row_bytes).is_multiple_of(WORD)
        };
        let in_words = order != ScaleOrder::ByExpert
            && is_in_words(&output)
            && input.scales.as_ref().is_none_or(is_in_words);
        let describe = |view: View<'_>| Scales {
            address: view.address,
            row_stride: (view.strides[0] * dtype.size()) as u64,
            column_stride: if in_words { WORD } else { view.strides[1] * dtype.size() } as u64,
            ..Scales::default()
        };
        call.scale_unit = if in_words { WORD } else { dtype.size() } as u32;
        call.token_scales = input.scales.map(describe).unwrap_or_default();
        call.row_scales = describe(output);
        call.header.set_field(kernel_args::FIELD_SCALE_BYTES, row_bytes as u32);
        match order {
            ScaleOrder::Strided => {
                call.header.capacity_rows = capacity(call, &output);
                // Peers write only whole rows of scales; the receiver spreads any other layout itself.
                if output.is_contiguous() && output.address.is_multiple_of(ROW_ALIGNMENT as u64) {
                    call.header.scales_sym_offset = self.sym_offset(&output);
                }
            }
            ScaleOrder::ByExpert => {
                let capacity = call.plan.expert_capacity;
                call.row_scales.group_rows = capacity;
                call.row_scales.group_gap = u64::from(capacity) * (row_bytes - dtype.size()) as u64;
            }
            ScaleOrder::Tiled if in_words && dtype == DType::U8 => set_tiles(call, &output)?,
            ScaleOrder::Tiled => {
                return Err(Error::invalid(
                    format!("a row's {columns} scales of type {dtype} cannot be put in tiles"),
                    "use a multiple of 4 one-byte scales a row, in contiguous and aligned tensors",
                ));
            }
        }
        Ok(row_bytes)
    }

    fn set_quantization(&self, call: &mut Call, input: &Input<'_>) -> Result<()> {
        call.quantize = match input.quantize {
            None => Quantize::Off,
            Some(ScaleFormat::F32) => Quantize::F32,
            Some(ScaleFormat::PowerOfTwo) => Quantize::PowerOfTwo,
            Some(ScaleFormat::Ue8m0) => Quantize::Ue8m0,
            Some(ScaleFormat::Mxfp8) => Quantize::Mxfp8,
            Some(ScaleFormat::Nvfp4) => Quantize::Nvfp4,
        };
        if input.quantize.is_some() {
            call.scalar = scalar_of("the input to quantize", &input.data)?;
        }
        let Some(scale) = &input.global_scale else { return Ok(()) };
        if call.quantize != Quantize::Nvfp4 {
            return Err(Error::invalid(
                "the input has a global scale, but is not quantized to NVFP4",
                "leave it out, or use that format",
            ));
        }
        call.global_scale = scale.address;
        self.check_weights("the global scale", scale, [1, 1])
    }
}

/// Turns the call's row-major scales, which are `output`, into tiled ones.
fn set_tiles(call: &mut Call, output: &View<'_>) -> Result<()> {
    let whole_tiles = |rows: u32| (rows as usize).next_multiple_of(Output::TILE_ROWS);
    let capacity = call.plan.expert_capacity;
    let rows = match capacity {
        0 => whole_tiles(call.header.capacity_rows),
        _ => call.plan.local_experts as usize * whole_tiles(capacity),
    };
    has_shape(OUTPUT, output, [output.rows.max(rows), output.columns])?;
    call.row_scales = Scales {
        row_stride: output.row_bytes() as u64,
        column_stride: (Output::TILE_ROWS * WORD) as u64,
        group_rows: capacity,
        group_gap: ((whole_tiles(capacity) - capacity as usize) * output.row_bytes()) as u64,
        is_tiled: 1,
        ..call.row_scales
    };
    Ok(())
}

/// Checks the scales of [`Output::scaled_by_expert`], and returns the first expert's part.
fn first_expert_scales<'a>(
    plan: &kernel_args::PlanRef,
    all: View<'a>,
    columns: usize,
) -> Result<View<'a>> {
    if plan.expert_capacity == 0 {
        return Err(Error::invalid(
            "the scales are laid out by expert, but the plan packs its experts",
            "give the plan an expert_capacity, or use Output::scaled",
        ));
    }
    let (experts, capacity) = (plan.local_experts as usize, plan.expert_capacity as usize);
    has_shape(OUTPUT, &all, [experts.saturating_mul(columns), capacity])?;
    is_contiguous(OUTPUT, &all)?;
    let mut first = all;
    (first.rows, first.columns) = (if experts == 0 { 0 } else { capacity }, columns);
    first.strides = [1, capacity];
    Ok(first)
}
