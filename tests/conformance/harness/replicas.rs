//! The tensors of the calls on replicas, and what the oracle expects in them.

use ferro_ep::reference::noise::Seed;
use ferro_ep::reference::placement::Routes;
use ferro_ep::reference::replicas::{self, Replicated};
use ferro_ep::reference::table::Table;
use ferro_ep::{Balancer, Buffer, DType};

use super::fixture::{Arena, RankFixture};
use super::guarded::{Guarded, Strides};

/// One rank's logical ids, and room for its physical ones.
pub struct Batch {
    pub ids: Guarded,
    pub physical: Guarded,
    /// The planner's mapping, or the caller's placement.
    pub table: Guarded,
}

impl Batch {
    /// Odd ranks have i32 ids, and the others i64.
    fn new(fixture: &mut RankFixture, logical: &Routes, table: &Table) -> Self {
        let (rank, topk) = (fixture.buffer.rank(), logical.topk);
        let ids = match rank % 2 {
            0 => Table::from_values(logical.ids[rank].clone(), topk),
            _ => narrow(&logical.ids[rank], topk),
        };
        Self {
            ids: Guarded::input(fixture, Arena::Ordinary, &ids),
            physical: Guarded::input(fixture, Arena::Ordinary, &filled(7, ids.shape())),
            table: Guarded::input(fixture, Arena::Ordinary, table),
        }
    }

    pub fn to_plan(fixture: &mut RankFixture, expected: &Replicated) -> Self {
        let shape = [members(&fixture.buffer).0, expected.spares];
        Self::new(fixture, &expected.logical, &filled(7, shape))
    }

    pub fn to_place(fixture: &mut RankFixture, logical: &Routes, placement: &[i32]) -> Self {
        let per_rank = placement.len() / fixture.buffer.ranks();
        Self::new(fixture, logical, &Table::from_values(placement.to_vec(), per_rank))
    }

    pub fn plan(
        &mut self,
        buffer: &mut Buffer,
        balancer: &mut Balancer,
        expected: &Replicated,
    ) -> ferro_ep::Result<()> {
        let (physical, mapping) = (self.physical.view_mut(), self.table.view_mut());
        buffer.plan_replicas(balancer, expected.balance, self.ids.view(), physical, mapping)
    }

    pub fn place(&mut self, buffer: &mut Buffer, balancer: &mut Balancer) -> ferro_ep::Result<()> {
        buffer.place(balancer, self.table.view(), self.ids.view(), self.physical.view_mut())
    }

    pub fn check_ids(&self, fixture: &mut RankFixture, physical: &Routes) {
        let expected = narrow(&physical.ids[fixture.buffer.rank()], physical.topk);
        self.physical.check(fixture, "the physical ids", &expected);
        self.ids.check_unchanged(fixture, "the ids");
    }

    pub fn check_plan(&self, fixture: &mut RankFixture, expected: &Replicated) {
        let mapping = expected.mappings[fixture.buffer.rank()].clone();
        self.table.check(fixture, "the mapping", &Table::from_values(mapping, expected.spares));
        self.check_ids(fixture, &expected.physical);
    }

    pub fn check_failed(&self, fixture: &mut RankFixture) {
        self.physical.check(fixture, "the physical ids", &filled(-1, self.ids.view().shape()));
    }
}

/// One tensor of each expert, for a copy of weights and for a sum of gradients.
pub struct Transfer {
    pub mapping: Guarded,
    pub weights: Guarded,
    pub spare_weights: Guarded,
    pub gradients: Guarded,
    pub spare_gradients: Guarded,
    copied: Table,
    summed: Table,
}

impl Transfer {
    /// `shape` is that of a rank's own experts, and `spares` says where its spares lie.
    pub fn new(
        fixture: &mut RankFixture,
        mapping: &[i32],
        dtype: DType,
        shape: [usize; 2],
        (arena, strides): (Arena, Strides),
    ) -> Self {
        let (members, member) = members(&fixture.buffer);
        let (spares, seed) = (mapping.len() / members, Seed(shape[1] as u64));
        let own = seed.named("own").tables(dtype, &vec![shape[0]; members], shape[1]);
        let held = seed.named("spares").tables(dtype, &vec![spares; members], shape[1]);
        let mut tensor = |arena, strides, table: &Table| {
            Guarded::new(fixture, arena, strides, table.rows, table)
        };
        let table = Table::from_values(mapping.to_vec(), spares);
        Self {
            mapping: tensor(Arena::Ordinary, Strides::Dense, &table),
            weights: tensor(Arena::Ordinary, strides, &own[member]),
            spare_weights: tensor(arena, strides, &Table::poisoned(dtype, [spares, shape[1]])),
            gradients: tensor(Arena::Ordinary, strides, &own[member]),
            spare_gradients: tensor(arena, strides, &held[member]),
            summed: replicas::summed(own[member].clone(), held, mapping, member),
            copied: replicas::copied(own, mapping, member),
        }
    }

    pub fn copy(&mut self, buffer: &mut Buffer) -> ferro_ep::Result<()> {
        buffer.copy_weights(self.weights.view(), self.spare_weights.view_mut(), self.mapping.view())
    }

    pub fn sum(&mut self, buffer: &mut Buffer) -> ferro_ep::Result<()> {
        let (spares, mapping) = (self.spare_gradients.view(), self.mapping.view());
        buffer.sum_gradients(self.gradients.view_mut(), spares, mapping)
    }

    pub fn check_copy(&self, fixture: &mut RankFixture) {
        self.spare_weights.check(fixture, "the spares' weights", &self.copied);
        self.weights.check_unchanged(fixture, "the weights");
    }

    pub fn check_sum(&self, fixture: &mut RankFixture) {
        self.gradients.check(fixture, "the gradients", &self.summed);
        self.spare_gradients.check_unchanged(fixture, "the spares' gradients");
    }

    /// Poison is all ones, which is also the NaN of a failed call.
    pub fn check_sum_failed(&self, fixture: &mut RankFixture) {
        let nan = Table::poisoned(self.summed.dtype, self.summed.shape());
        self.gradients.check(fixture, "the gradients", &nan);
    }
}

/// How many ranks this rank's domain has, and its position among them.
pub fn members(buffer: &Buffer) -> (usize, usize) {
    let members = replicas::members(buffer.domains(), buffer.rank());
    (members.len(), members.binary_search(&buffer.rank()).unwrap())
}

fn narrow(ids: &[i64], topk: usize) -> Table {
    Table::from_values(ids.iter().map(|&id| id as i32).collect(), topk)
}

fn filled(id: i32, [rows, columns]: [usize; 2]) -> Table {
    Table::from_values(vec![id; rows * columns], columns)
}
