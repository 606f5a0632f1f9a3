//! Slurm's `srun`, by the variables that it sets whatever `--mpi` is.

use std::time::Duration;

use super::by_name::{RootHost, is_host};
use super::variables::Variables;
use super::{Place, Way, processes};
use crate::Error;

/// From here up, a step is a batch script or `salloc`'s shell, and not a set of tasks.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

/// A step of one task is no job to join: it is usually a shell.
pub(super) fn find(variables: &Variables, _: Duration) -> Result<Option<Place>, Error> {
    // A batch script has SLURM_PROCID and SLURM_NTASKS too, but not this.
    if !variables.has("SLURM_STEP_NUM_TASKS") {
        return Ok(None);
    }
    // Slurm prints it as signed in one place, and as unsigned in another.
    let parse_step = |text: &str| text.parse().ok().or(text.parse().ok().map(i32::cast_unsigned));
    let step = variables.required("SLURM_STEP_ID", "a whole number", parse_step)?;
    if step >= FIRST_SPECIAL_STEP || is_batch_script(variables)? {
        return Ok(None);
    }
    let (rank, size) = variables.rank_and_size("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")?;
    if size == 1 {
        return Ok(None);
    }
    let job =
        variables.required("SLURM_JOB_ID", "a whole number", |text| text.parse::<u64>().ok())?;
    let name = format!("slurm {} {job}.{step}", variables.name("SLURM_CLUSTER_NAME")?);
    let root = match variables.count("SLURM_STEP_NUM_NODES")? {
        1 => RootHost::This,
        // `--distribution=arbitrary` can do this.
        _ if rank == 0 && !matches!(&*variables.name("SLURM_NODEID")?, "" | "0") => {
            RootHost::Unexpected
        }
        _ => {
            let expected = "a list of nodes, such as node[01-04,07]";
            RootHost::Named(variables.required("SLURM_STEP_NODELIST", expected, first_node)?)
        }
    };
    Ok(Some(Place { rank, size, name, way: Way::ByName(root) }))
}

/// A script that a task has submitted inherits that task's step. Only its parent's title tells.
fn is_batch_script(variables: &Variables) -> Result<bool, Error> {
    let parent = processes::ancestors(&variables.name("SLURM_TASK_PID")?).next();
    let title = parent.and_then(|parent| processes::command_line(&parent)).unwrap_or_default();
    Ok(title.starts_with("slurmstepd") && title.contains(".batch"))
}

/// The first name of a list such as `rack[1-2]-node[08-16,20],login`.
pub(super) fn first_node(list: &str) -> Option<String> {
    let (mut name, mut rest) = (String::new(), list);
    loop {
        let (plain, after) = rest.split_at(rest.find(['[', ',']).unwrap_or(rest.len()));
        name += plain;
        let Some(inside) = after.strip_prefix('[') else {
            return Some(name).filter(|name| is_host(name));
        };
        let ranges;
        (ranges, rest) = inside.split_once(']')?;
        name += ranges.split(['-', ',']).next().filter(|first| !first.is_empty())?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_node_keeps_its_zeros_and_every_part_of_its_name() {
        for (list, first) in [
            ("a", "a"),
            ("gpu-7,gpu-9", "gpu-7"),
            ("node[008-016,020]", "node008"),
            ("node[3,1],other[1-2]", "node3"),
            ("login,node[1-2]", "login"),
            ("rack[1-2]-node[08-16].example", "rack1-node08.example"),
        ] {
            assert_eq!(first_node(list).as_deref(), Some(first));
        }
        for list in [",a", "node[1-2", "node[]", "node]", "a b", &"n".repeat(256)] {
            assert_eq!(first_node(list), None, "{list}");
        }
    }
}
