//! Times collective calls.

use std::time::Instant;

use crate::failure::Result;
use crate::team::Team;

const ROUNDS: usize = 5;
/// Long enough that the launch of the first call and the wake-up after the last do not show.
const ROUND_SECONDS: f64 = 0.025;
const AUTOMATIC_REPEATS: (usize, usize) = (3, 2000);

/// Seconds a call: the slowest rank's time, in the median of five rounds.
///
/// `run` makes a number of calls back to back and waits for them.
pub fn seconds_per_call(
    team: &Team,
    repeats: Option<usize>,
    mut run: impl FnMut(usize) -> Result<()>,
) -> Result<f64> {
    median_of_rounds(team, repeats, |calls| {
        // Ranks leave a barrier further apart than they leave a call.
        run(1)?;
        let start = Instant::now();
        run(calls)?;
        Ok(start.elapsed().as_secs_f64() / calls as f64)
    })
}

/// How many calls of this length a round has by default.
pub fn calls_in_round(seconds: f64) -> usize {
    ((ROUND_SECONDS / seconds) as usize).clamp(AUTOMATIC_REPEATS.0, AUTOMATIC_REPEATS.1)
}

/// [`seconds_per_call`] for calls that time themselves: `time` returns this rank's mean for a number of them.
pub fn median_of_rounds(
    team: &Team,
    repeats: Option<usize>,
    mut time: impl FnMut(usize) -> Result<f64>,
) -> Result<f64> {
    let mut round = |calls: usize| -> Result<f64> {
        team.barrier()?;
        Ok(team.gather(time(calls)?)?.into_iter().fold(0.0, f64::max))
    };
    let calls = match repeats {
        Some(calls) => calls,
        None => calls_in_round(round(AUTOMATIC_REPEATS.0)?),
    };
    let mut rounds = (0..ROUNDS).map(|_| round(calls)).collect::<Result<Vec<_>>>()?;
    rounds.sort_by(f64::total_cmp);
    Ok(rounds[ROUNDS / 2])
}
