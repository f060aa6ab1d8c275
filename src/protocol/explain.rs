//! Turns a backend's report into an [`Error`].

use std::time::Duration;

use crate::api::view::DType;
use crate::error::Error;
use crate::kernel_args::{self, Fault, HeaderField, Operation, ReplicaCall, ReplicaField, Report};

pub(crate) fn explain(report: &Report, timeout: Duration) -> Error {
    let [first, second, third, fourth] = report.details;
    let (sequence, rank) = (kernel_args::sequence(report.epoch), report.rank as usize);
    match report.fault {
        Fault::Timeout => Error::Timeout {
            operation: replica_call_name(report.replica_call)
                .unwrap_or(operation_name(report.operation)),
            sequence,
            missing: report.missing().collect(),
            timeout,
        },
        Fault::Mismatch if report.replica_call != ReplicaCall::None => Error::CallMismatch {
            sequence,
            field: REPLICA_FIELD_NAMES.get(first as usize).unwrap_or(&"a property"),
            first_rank: fourth as usize,
            rank,
            expected: replica_field_value(first as ReplicaField, second as u32),
            found: replica_field_value(first as ReplicaField, third as u32),
        },
        Fault::Mismatch => Error::CallMismatch {
            sequence,
            field: FIELD_NAMES.get(first as usize).unwrap_or(&"a property"),
            first_rank: fourth as usize,
            rank,
            expected: field_value(first as HeaderField, second as u32),
            found: field_value(first as HeaderField, third as u32),
        },
        Fault::Masked => Error::Masked { sequence },
        Fault::BadExpert => Error::ExpertOutOfRange {
            token: first as usize,
            slot: second as usize,
            id: third,
            experts: fourth as usize,
        },
        Fault::Overflow => {
            Error::RowBudget { rank, needed: first as usize, budget: second as usize }
        }
        Fault::NoForwarder => Error::invalid(
            format!(
                "in call {sequence}, the {second} ranks from rank {first} on that can take rank \
                 {rank}'s tokens into their NVLink domain are all masked"
            ),
            "regroup without the rest of that domain, or create a new buffer on the ranks that are \
             left",
        ),
        Fault::Malformed => Error::invalid(
            format!("in call {sequence}, a damaged message arrived from rank {rank}"),
            "check the network and that all ranks run one version of FerroEP, and then regroup",
        ),
        Fault::BadPlacement if first < 0 => Error::invalid(
            format!("the placement gives expert {second} no physical expert"),
            format!("name each of the {third} experts in it at least once, and then regroup"),
        ),
        Fault::BadPlacement => Error::invalid(
            format!("element {first} of the placement or mapping is {second}"),
            format!("use -1 or an expert below {third}, and then regroup"),
        ),
        Fault::Unproduced => Error::invalid(
            format!(
                "in call {sequence}, counter {first} of combine's rows did not reach {second} \
                 within {timeout:?}"
            ),
            "check the block size and the threshold, and that the producer has SMs of its own; \
             then regroup",
        ),
        Fault::Unrouted => Error::invalid(
            format!(
                "in call {sequence}, rank {rank}'s plan was not routed for the call's tokens and ranks"
            ),
            "route it again after a mask or a regroup, and replay a graph that routes it before those that use it",
        ),
    }
}

/// In the order of [`HeaderField`].
const FIELD_NAMES: [&str; kernel_args::HEADER_FIELDS as usize] = [
    "operation",
    "experts",
    "topk",
    "layout",
    "expert alignment",
    "expert capacity",
    "plan",
    "dtype",
    "row bytes",
    "scale bytes",
    "weighted",
    "unsummed",
    "the digest of its mask",
];

/// The value comes from another rank, and is shown as a number if it means nothing here.
fn field_value(field: HeaderField, value: u32) -> String {
    let named = match field {
        kernel_args::FIELD_OPERATION => bytemuck::checked::try_cast(value)
            .ok()
            .map(|operation| operation_name(operation).into()),
        kernel_args::FIELD_EXPERT_MAJOR => {
            Some(if value == 0 { "compact" } else { "expert-major" }.into())
        }
        kernel_args::FIELD_PLAN => {
            let sequence = kernel_args::sequence(value.into()) % (1 << kernel_args::PLAN_ID_BITS);
            Some(format!("that of call {sequence}"))
        }
        kernel_args::FIELD_DTYPE => {
            DType::ALL.iter().find(|&&dtype| dtype as u32 == value).map(DType::to_string)
        }
        kernel_args::FIELD_WEIGHTED | kernel_args::FIELD_UNSUMMED => Some((value != 0).to_string()),
        _ => None,
    };
    named.unwrap_or_else(|| value.to_string())
}

fn operation_name(operation: Operation) -> &'static str {
    match operation {
        Operation::Route => "dispatch's routing",
        Operation::Dispatch => "dispatch",
        Operation::Combine => "combine",
        Operation::CombineBackward => "combine_backward",
        Operation::CombineWeights => "combine_weights",
    }
}

/// In the order of [`ReplicaField`].
const REPLICA_FIELD_NAMES: [&str; kernel_args::REPLICA_FIELDS as usize] = [
    "operation",
    "experts",
    "physical experts",
    "min_rows",
    "dtype",
    "bytes per expert",
    "placement or mapping digest",
];

fn replica_field_value(field: ReplicaField, value: u32) -> String {
    let call = bytemuck::checked::try_cast(value).ok().and_then(replica_call_name);
    match (field, call) {
        (kernel_args::REPLICA_CALL, Some(name)) => name.into(),
        (kernel_args::REPLICA_MIN_ROWS, _) if value == 0 => "the default".into(),
        (kernel_args::REPLICA_DTYPE, _) => field_value(kernel_args::FIELD_DTYPE, value),
        _ => value.to_string(),
    }
}

fn replica_call_name(call: ReplicaCall) -> Option<&'static str> {
    match call {
        ReplicaCall::None => None,
        ReplicaCall::Place => Some("place"),
        ReplicaCall::PlanExact => Some("an exact plan of replicas"),
        ReplicaCall::PlanNear => Some("a plan of replicas"),
        ReplicaCall::CopyWeights => Some("copy_weights"),
        ReplicaCall::SumGradients => Some("sum_gradients"),
    }
}
