//! Fast, deterministic dispatch and combine for Mixture-of-Experts layers.
//!
//! A [`Plan`] says where every row goes, and depends on the routing alone.
//! [`Buffer::dispatch`] moves tokens along it to their experts' ranks, and [`Buffer::combine`]
//! sums the results back. The [`memory`] layer underneath knows nothing of experts and can be
//! used by itself. Items that are hidden from these docs serve the CLI, the Python package and
//! the C library, and may change.
//!
//! ```
//! use std::time::Duration;
//!
//! use ferro_ep::group::{Bootstrap, ThreadGroup};
//! use ferro_ep::{Backend, Buffer, Config, PlanSpec, Routing, View, ViewMut};
//!
//! fn layer(group: &dyn Bootstrap) -> ferro_ep::Result<Vec<f32>> {
//!     let config = Config::builder(1, 8, 2).backend(Backend::Host).build()?;
//!     let mut buffer = Buffer::new(group, &config)?;
//!     let mut plan = buffer.plan(PlanSpec::expert_major(4, 2))?;
//!     let (token, experts) = (vec![1.0_f32; 8], vec![0, 3]);
//!     let (mut rows, mut sum) = (vec![0.0_f32; plan.row_budget() * 8], vec![0.0; 8]);
//!
//!     let routing = Routing::new(View::from_slice(&experts, 2)?);
//!     let (input, output) = (View::from_slice(&token, 8)?, ViewMut::from_slice(&mut rows, 8)?);
//!     buffer.dispatch(&mut plan, routing, input, output)?;
//!     rows.iter_mut().for_each(|value| *value *= 10.0); // the experts
//!     buffer.combine(&plan, View::from_slice(&rows, 8)?, ViewMut::from_slice(&mut sum, 8)?)?;
//!     buffer.close(group).map(|()| sum)
//! }
//!
//! std::thread::scope(|scope| {
//!     for group in ThreadGroup::create(2, Duration::from_secs(60)) {
//!         scope.spawn(move || assert_eq!(layer(&group).unwrap(), [20.0; 8]));
//!     }
//! });
//! ```

mod api;
mod backend;
mod buffer;
mod error;
pub mod group;
mod kernel_args;
pub mod memory;
mod network;
mod protocol;
#[cfg(feature = "reference")]
#[doc(hidden)]
pub mod reference;
mod sys;
#[cfg(any(test, feature = "testing"))]
#[doc(hidden)]
pub mod testing;

pub use api::arguments::{Input, Output, Routing, ScaleFormat, Sum};
pub use api::balancer::{Balance, Balancer};
pub use api::config::{Backend, Config, ConfigBuilder, Mode};
pub use api::counters::Counters;
pub use api::on_failure::OnFailure;
pub use api::plan::{Counts, Plan, PlanSpec};
pub use api::plan_layout::{PlanLayout, PlanTable};
pub use api::tensor::{Memory, Tensor};
pub use api::view::{DType, Element, View, ViewMut};
#[doc(hidden)]
pub use backend::cuda::PeerLink;
pub use buffer::{Buffer, Destination, Pending, Region};
#[doc(hidden)]
pub use buffer::{DeepEpTables, PlanCopies, WireMark};
pub use cudarc;
#[doc(hidden)]
pub use error::ErrorKind;
pub use error::{Error, Result};
pub use half::{bf16, f16};
#[doc(hidden)]
pub use network::LinkSpeed;
pub use network::{Network, NetworkInfo};
#[doc(hidden)]
pub use sys::cuda::Symbol as CudaSymbol;
