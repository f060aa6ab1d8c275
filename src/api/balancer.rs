//! What turns logical expert ids into physical ones.

use crate::api::plan::Plan;
use crate::api::tensor::Tensor;

/// How level [`Buffer::plan_replicas`](crate::Buffer::plan_replicas) makes the load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Balance {
    /// No rank gets more slots than the mean of its NVLink domain, rounded up. Each rank needs as
    /// many spares as it has experts.
    Exact,
    /// Towards that mean, with the spares that there are.
    Near {
        /// No replica is made that takes fewer rows than this off a rank's surplus. The default is
        /// 1/64 of the mean.
        min_rows: Option<usize>,
    },
}

/// The working memory of [`Buffer::plan_replicas`](crate::Buffer::plan_replicas) and
/// [`Buffer::place`](crate::Buffer::place), from [`Buffer::balancer`](crate::Buffer::balancer).
///
/// It keeps nothing between calls, so all layers can share one.
#[derive(Debug)]
pub struct Balancer {
    pub(crate) experts: usize,
    /// A [`BalanceTables`](crate::kernel_args::BalanceTables).
    pub(crate) tables: Tensor,
    // The dispatch that brings each rank's message to all.
    pub(crate) plan: Plan,
    pub(crate) topk_idx: Tensor,
    pub(crate) sent: Tensor,
    pub(crate) received: Tensor,
    pub(crate) message_rows: usize,
}

impl Balancer {
    /// The number of logical experts.
    pub fn experts(&self) -> usize {
        self.experts
    }
}
