//! One rank's inputs for a case, and the outputs that the oracle expects.

use std::iter;

use ferro_ep::DType;

use crate::args::{Op, Payload, RowOrder};
use crate::failure::{Failure, Result};
use crate::job::{Case, Job};
use ferro_ep::reference::table::Table;
use ferro_ep::reference::{fp8, sum};

/// Rows, and their scales if they have any.
pub struct Scaled<T> {
    pub data: T,
    pub scales: Option<T>,
}

impl<T> Scaled<T> {
    pub fn try_map<U, E>(
        &self,
        mut convert: impl FnMut(&T) -> std::result::Result<U, E>,
    ) -> std::result::Result<Scaled<U>, E> {
        let data = convert(&self.data)?;
        Ok(Scaled { data, scales: self.scales.as_ref().map(convert).transpose()? })
    }
}

impl Scaled<Table> {
    pub fn row_bytes(&self) -> usize {
        self.data.row_bytes() + self.scales.as_ref().map_or(0, Table::row_bytes)
    }

    pub fn bytes(&self) -> usize {
        self.data.rows * self.row_bytes()
    }
}

pub struct Workload {
    pub case: Case,
    pub input: Scaled<Table>,
    pub expected: Scaled<Table>,
    /// The combine of a round trip, whose dispatch this is.
    pub back: Option<Box<Self>>,
}

impl Workload {
    pub fn new(job: &Job, case: &Case, rank: usize, domains: &[usize]) -> Self {
        let (placement, tokens) = (&case.placement, case.placement.routes.tokens());
        let dtype = match case.payload {
            Payload::Bf16 | Payload::Fp8Fused | Payload::Mxfp8Fused | Payload::Nvfp4Fused => {
                DType::Bf16
            }
            Payload::Fp16 => DType::F16,
            Payload::Fp32 => DType::F32,
            Payload::Fp8 => DType::U8,
        };
        if case.op == Op::Combine {
            let rows = job.seed.named("rows").tables(dtype, &placement.row_counts(), job.hidden);
            let weighted = case.layout == RowOrder::Expert;
            let weights = weighted.then(|| placement.routes.weights[rank].clone());
            let input = Scaled { data: rows[rank].clone(), scales: None };
            let recipe = sum::Recipe { weights, domains: domains.to_vec(), ..Default::default() };
            let expected =
                Scaled { data: sum::combined(placement, rank, rows, recipe), scales: None };
            return Self { case: case.clone(), input, expected, back: None };
        }

        let mut data = job.seed.named("tokens").tables(dtype, &tokens, job.hidden);
        let mut scales = (case.payload == Payload::Fp8).then(|| {
            job.seed.named("scales").tables(DType::F32, &tokens, job.hidden.div_ceil(fp8::BLOCK))
        });
        let own = |tables: &Vec<Table>| tables[rank].clone();
        let input = Scaled { data: own(&data), scales: scales.as_ref().map(own) };
        if let Some(format) = case.payload.fused() {
            let sent = data.iter().map(|table| fp8::quantized(table, format)).unzip();
            (data, scales) = (sent.0, Some(sent.1));
        }
        let received = |sent| placement.dispatched(rank, sent);
        let expected = Scaled { data: received(data), scales: scales.map(received) };
        let back = (case.op == Op::RoundTrip).then(|| {
            let payload = if case.payload.is_quantized() { Payload::Bf16 } else { case.payload };
            Box::new(Self::new(
                job,
                &Case { op: Op::Combine, payload, ..case.clone() },
                rank,
                domains,
            ))
        });
        Self { case: case.clone(), input, expected, back }
    }

    /// The workload of each call.
    pub fn legs(&self) -> impl Iterator<Item = &Self> {
        iter::once(self).chain(self.back.as_deref())
    }

    /// The expected output is kept if it costs more to compute again than to read.
    pub fn stored_bytes(&self) -> usize {
        let is_costly = self.case.op == Op::Combine || self.case.payload.fused().is_some();
        if is_costly { self.expected.bytes() } else { 0 }
    }

    pub fn store_expected(&mut self) -> Result<()> {
        if self.stored_bytes() > 0 {
            self.expected = self.expected.try_map(Table::stored).map_err(|_| {
                Failure::new("the oracle ran out of memory; lower --tokens or --hidden")
            })?;
        }
        Ok(())
    }

    /// The tensors on the experts' side, which are also what travels.
    fn expert_side(&self) -> &Scaled<Table> {
        if self.case.op == Op::Combine { &self.input } else { &self.expected }
    }

    pub fn expert_bytes(&self) -> usize {
        self.legs().map(|leg| leg.expert_side().bytes()).sum()
    }

    /// This rank's traffic if it read each input once and wrote each output once.
    pub fn least_bytes(&self) -> usize {
        self.legs().map(|leg| leg.input.bytes() + leg.expected.bytes()).sum()
    }

    /// What crosses for a token that goes to one other rank or domain.
    pub fn crossing_row_bytes(&self) -> usize {
        self.legs().map(|leg| leg.expert_side().row_bytes()).sum()
    }
}
