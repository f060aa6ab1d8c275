//! `ferro-ep check`.

use crate::args::{RowMemory, RowOrder};
use crate::failure::Result;
use crate::job::{Defaults, Job};
use crate::report::{Column, Record};
use crate::sweep;
use crate::team::Team;

pub const DEFAULTS: Defaults = Defaults {
    layouts: &[RowOrder::Compact, RowOrder::Expert],
    decode_layouts: &[RowOrder::Compact, RowOrder::Expert],
    memories: &[RowMemory::Shared, RowMemory::Ordinary],
};

pub fn run(team: &Team, job: &Job) -> Result<()> {
    let columns =
        [Column::Number("rows", 9, 0), Column::Number("imbalance", 9, 3), Column::Text("check", 5)];
    sweep::run(team, job, &columns, |_, _, _| Ok(Record::new()))
}
