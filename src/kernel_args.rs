//! The structures that Rust and the kernels share, generated from `csrc/kernel_args.h`.

#[allow(dead_code, reason = "some items serve only the kernels")]
#[allow(clippy::undocumented_unsafe_blocks, reason = "bindgen zeroes plain C structures")]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/kernel_args.rs"));
}

pub(crate) use generated::*;

/// What a buffer's count of calls starts at. Flags and plan ids hold only the low bits of an epoch.
/// From here they all wrap around after 16 calls, so that every test covers that case.
pub(crate) const CALLS_AT_START: u64 = (1 << 47) - 16;

/// A call's number for the user, from 1.
pub(crate) fn sequence(epoch: u64) -> u64 {
    epoch.wrapping_sub(CALLS_AT_START)
}

impl Call {
    /// The operation is also a header field, since all ranks must agree on it.
    pub(crate) fn set_operation(&mut self, operation: Operation) {
        self.operation = operation;
        self.header.set_field(FIELD_OPERATION, operation as u32);
    }

    /// A call of the throughput protocol has no phases.
    pub(crate) fn is_low_latency(&self) -> bool {
        self.phases != 0
    }

    /// Whether the call routes its plan.
    pub(crate) fn routes(&self) -> bool {
        match self.operation {
            Operation::Route => true,
            Operation::Dispatch => self.is_low_latency(),
            Operation::Combine | Operation::CombineBackward | Operation::CombineWeights => false,
        }
    }

    /// Whether it is a combine whose addends travel as FP8.
    pub(crate) fn travels_as_fp8(&self) -> bool {
        self.operation == Operation::Combine && self.header.field(FIELD_SCALE_BYTES) != 0
    }

    /// In a combine, the bytes of an addend that reaches its source rank.
    pub(crate) fn addend_bytes(&self) -> usize {
        let [row, scales] = [FIELD_ROW_BYTES, FIELD_SCALE_BYTES].map(|it| self.header.field(it));
        (if self.travels_as_fp8() { row / 2 + scales } else { row }) as usize
    }

    /// The size of the expert ids, and of every other table with an element for each slot.
    pub(crate) fn slots(&self) -> usize {
        self.header.tokens as usize * self.plan.topk as usize
    }
}

impl Fault {
    pub(crate) fn severity(self) -> Severity {
        match self {
            Self::Timeout
            | Self::Mismatch
            | Self::Masked
            | Self::NoForwarder
            | Self::Malformed
            | Self::BadPlacement
            | Self::Unproduced => SEVERITY_FATAL,
            Self::Overflow | Self::Unrouted => SEVERITY_CALL,
            Self::BadExpert => SEVERITY_SLOT,
        }
    }
}

impl Scales {
    /// From the address to the first scale of `row`, as `row_start` in `csrc/copy/scales.cuh`.
    pub(crate) fn row_offset(&self, row: usize) -> usize {
        let group = row.checked_div(self.group_rows as usize).unwrap_or(0);
        let in_group = row - group * self.group_rows as usize;
        let in_tile = if self.is_tiled != 0 { in_group % SCALE_TILE_ROWS as usize } else { 0 };
        group * self.group_gap as usize
            + (row - in_tile) * self.row_stride as usize
            + (in_tile % 32 * 16 + in_tile / 32 * 4)
    }
}

impl RowCounters {
    /// As `counter_of` in `csrc/comm/producer.cuh`.
    pub(crate) fn of_row(&self, row: u32) -> u32 {
        row / self.group_rows * self.group_counters + row % self.group_rows / self.block_rows
    }
}

impl CallHeader {
    pub(crate) fn field(&self, field: HeaderField) -> u32 {
        self.fields[field as usize]
    }

    pub(crate) fn set_field(&mut self, field: HeaderField, value: u32) {
        self.fields[field as usize] = value;
    }
}

impl ReplicaHeader {
    pub(crate) fn field(&self, field: ReplicaField) -> u32 {
        self.fields[field as usize]
    }

    pub(crate) fn set_field(&mut self, field: ReplicaField, value: u32) {
        self.fields[field as usize] = value;
    }

    pub(crate) fn call(&self) -> ReplicaCall {
        bytemuck::checked::try_cast(self.field(REPLICA_CALL)).unwrap_or(ReplicaCall::None)
    }
}

impl PlanRef {
    pub(crate) fn weights_per_row(&self) -> u32 {
        if self.expert_major == 0 { self.topk } else { 1 }
    }

    /// Where an entry's id and weight stand in the tables of received rows.
    pub(crate) fn value_index(&self, entry: &RecvEntry) -> usize {
        match self.expert_major {
            0 => entry.row as usize * self.topk as usize + usize::from(entry.slot),
            _ => entry.row as usize,
        }
    }

    /// From the summary to the end of the last table.
    pub(crate) fn bytes(&self) -> usize {
        let weights = self.budget as usize * self.weights_per_row() as usize;
        (self.row_weights - self.summary) as usize + weights * size_of::<f32>()
    }

    /// The same plan with its summary at `address`.
    pub(crate) fn moved_to(mut self, address: u64) -> Self {
        let origin = self.summary;
        for table in [
            &mut self.summary,
            &mut self.sources,
            &mut self.slots,
            &mut self.entries,
            &mut self.chunk_entries,
            &mut self.expert_counts,
            &mut self.expert_offsets,
            &mut self.row_ids,
            &mut self.row_weights,
        ] {
            *table = *table - origin + address;
        }
        self
    }
}

impl Report {
    /// The ranks that a timeout names.
    pub(crate) fn missing(&self) -> impl Iterator<Item = usize> {
        (0..MAX_RANKS as usize).filter(|rank| self.details[rank / 64] >> (rank % 64) & 1 != 0)
    }

    /// The `details` of a timeout that names these ranks.
    pub(crate) fn missing_as_details(missing: &[usize]) -> [i64; 4] {
        let mut bits = [0; 4];
        missing.iter().for_each(|rank| bits[rank / 64] |= 1 << (rank % 64));
        bits
    }
}
