//! Route, dispatch, combine and their backward passes.

use super::Buffer;
use super::calls::routed_tokens;
use super::profiler::Range;
use super::submit::{Pending, SEND, SEND_RECV};
use crate::api::arguments::{Input, Output, Routing, Sum};
use crate::api::plan::{Counts, Plan};
use crate::api::tracking::SliceUses;
use crate::api::view::{View, ViewMut};
use crate::error::Result;

impl Buffer {
    /// Routes `plan` and sends `input`'s tokens along it. The plan then holds the received ids,
    /// weights and counts. Rows of `output` past the plan's row count are left alone.
    pub fn dispatch<'a>(
        &mut self,
        plan: &mut Plan,
        routing: Routing<'_>,
        input: impl Into<Input<'a>>,
        output: impl Into<Output<'a>>,
    ) -> Result<()> {
        let _range = Range::new(c"ferro_ep::dispatch");
        let (input, output): (Input<'_>, Output<'_>) = (input.into(), output.into());
        let uses = SliceUses::of(&routing).and(&input).and(&output);
        uses.record_after(|| self.submit_dispatch(plan, routing, input, output, SEND_RECV))?;
        self.settle()
    }

    /// The send phase of [`dispatch`](Self::dispatch): see [`Pending`].
    pub fn start_dispatch<'a>(
        &mut self,
        plan: &'a mut Plan,
        routing: Routing<'a>,
        input: impl Into<Input<'a>>,
        output: impl Into<Output<'a>>,
    ) -> Result<Pending<'a>> {
        let _range = Range::new(c"ferro_ep::start_dispatch");
        let (input, output) = (input.into(), output.into());
        let uses = SliceUses::of(&routing).and(&input).and(&output);
        let index =
            uses.record_after(|| self.submit_dispatch(plan, routing, input, output, SEND))?;
        self.pending(index, uses)
    }

    /// Routes `plan` and moves no rows. With [`counts`](Self::counts) and
    /// [`dispatch_planned`](Self::dispatch_planned), this lets the caller allocate exactly.
    pub fn route(&mut self, plan: &mut Plan, routing: Routing<'_>) -> Result<()> {
        let _range = Range::new(c"ferro_ep::route");
        let call = self.route_call(plan, routing)?;
        SliceUses::of(&routing).record_after(|| self.submit_route(plan, &call))?;
        self.settle()
    }

    /// Reads what a routed plan brings to this rank. Local; waits like
    /// [`synchronize`](Self::synchronize).
    pub fn counts(&mut self, plan: &Plan) -> Result<Counts> {
        routed_tokens(plan)?;
        let rows = self.read::<i32>(plan.row_count())?.iter().map(|&rows| rows as usize).sum();
        let per_expert = self.read::<i32>(plan.expert_counts())?;
        Ok(Counts { rows, per_expert: per_expert.iter().map(|&count| count as usize).collect() })
    }

    /// Sends tokens of any payload along a routed plan. This is also the backward pass of an
    /// unweighted [`combine`](Self::combine).
    pub fn dispatch_planned<'a>(
        &mut self,
        plan: &Plan,
        input: impl Into<Input<'a>>,
        output: impl Into<Output<'a>>,
    ) -> Result<()> {
        let _range = Range::new(c"ferro_ep::dispatch_planned");
        let (input, output) = (input.into(), output.into());
        let uses = SliceUses::of(&input).and(&output);
        let call = self.dispatch_call(plan, routed_tokens(plan)?, input, output)?;
        uses.record_after(|| self.submit_planned(plan, &call))?;
        self.settle()
    }

    /// Sums each token's rows into `output`, `[tokens, hidden]`, as [`Sum`] describes. Padding
    /// rows are never read. Unweighted, this is also the backward pass of dispatch.
    pub fn combine<'a>(
        &mut self,
        plan: &Plan,
        sum: impl Into<Sum<'a>>,
        output: ViewMut<'_>,
    ) -> Result<()> {
        let _range = Range::new(c"ferro_ep::combine");
        let sum: Sum<'_> = sum.into();
        let uses = SliceUses::of(&sum).and(&output);
        let mut call = self.combine_call(plan, sum, output)?;
        uses.record_after(|| self.submit_combine(plan, &mut call, SEND_RECV))?;
        self.settle()
    }

    /// The send phase of [`combine`](Self::combine): see [`Pending`].
    pub fn start_combine<'a>(
        &mut self,
        plan: &'a Plan,
        sum: impl Into<Sum<'a>>,
        output: ViewMut<'a>,
    ) -> Result<Pending<'a>> {
        let _range = Range::new(c"ferro_ep::start_combine");
        let sum = sum.into();
        let uses = SliceUses::of(&sum).and(&output);
        let mut call = self.combine_call(plan, sum, output)?;
        let index = uses.record_after(|| self.submit_combine(plan, &mut call, SEND))?;
        self.pending(index, uses)
    }

    /// The backward pass of a combine of `rows` with the plan's weights, in one pass.
    ///
    /// A row of `grad_rows` becomes its weight times its token's row of `grad_output`, and padding
    /// becomes zero. A slot of `grad_weights`, f32 `[tokens, topk]`, becomes the dot product of
    /// that token's row with its row of `rows`, or 0 if it names no expert. For weights that were
    /// given only to combine, [`route`](Self::route) the same ids with them first.
    pub fn combine_backward(
        &mut self,
        plan: &Plan,
        grad_output: View<'_>,
        rows: View<'_>,
        grad_rows: ViewMut<'_>,
        grad_weights: ViewMut<'_>,
    ) -> Result<()> {
        let _range = Range::new(c"ferro_ep::combine_backward");
        let uses = SliceUses::of(&grad_output).and(&rows).and(&grad_rows).and(&grad_weights);
        let call = self.backward_call(plan, grad_output, rows, grad_rows, grad_weights)?;
        uses.record_after(|| self.submit_planned(plan, &call))?;
        self.settle()
    }

    /// The backward pass of dispatch's weights: brings each slot's value in `values`, shaped like
    /// [`Plan::weights`] with any sufficient row count, back to its source rank's `output`, f32
    /// `[tokens, topk]`. Slots that name no expert get 0.
    pub fn combine_weights(
        &mut self,
        plan: &Plan,
        values: View<'_>,
        output: ViewMut<'_>,
    ) -> Result<()> {
        let _range = Range::new(c"ferro_ep::combine_weights");
        let uses = SliceUses::of(&values).and(&output);
        let call = self.weights_call(plan, values, output)?;
        uses.record_after(|| self.submit_planned(plan, &call))?;
        self.settle()
    }
}
