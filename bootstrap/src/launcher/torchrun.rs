//! PyTorch's `torchrun`.
//!
//! Its store is not used. Anyone can read it, so it cannot carry a secret; it outlives restarts, so
//! it would offer dead addresses; and its protocol is private.

use std::time::Duration;

use super::by_name::{RootHost, is_host};
use super::variables::Variables;
use super::{Place, Way};
use crate::Error;

const RUN_ID: &str = "TORCHELASTIC_RUN_ID";

pub(super) fn find(variables: &Variables, _: Duration) -> Result<Option<Place>, Error> {
    variables.has(RUN_ID).then(|| read(variables)).transpose()
}

/// Other tools set PyTorch's four variables without `torchrun`.
pub(super) fn find_imitation(variables: &Variables, _: Duration) -> Result<Option<Place>, Error> {
    let names = ["RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"];
    names.iter().all(|name| variables.has(name)).then(|| read(variables)).transpose()
}

fn read(variables: &Variables) -> Result<Place, Error> {
    let (rank, size) = variables.rank_and_size("RANK", "WORLD_SIZE")?;
    // Two live jobs on a host differ in this, for their stores hold it. The count of restarts is
    // left out, because each host's agent has its own; a restart first stops every worker.
    let port = variables.required("MASTER_PORT", "a port", |text| text.parse::<u16>().ok())?;
    let name = format!("torchrun {} {port}", variables.name(RUN_ID)?);
    let root = if variables.counts_all("LOCAL_WORLD_SIZE", size)? {
        RootHost::This
    } else {
        RootHost::Named(variables.required("MASTER_ADDR", "a host's name or address", |text| {
            Some(text.trim_matches(['[', ']']).to_owned()).filter(|host| is_host(host))
        })?)
    };
    Ok(Place { rank, size, name, way: Way::ByName(root) })
}
