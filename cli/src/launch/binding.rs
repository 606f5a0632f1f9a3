//! Shares the launcher's CPUs among the ranks.

use std::collections::BTreeMap;

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

/// Disjoint, equal sets of CPUs, one for each rank, or `None` if there are too few.
pub(super) fn cpu_sets(ranks: usize) -> Option<Vec<CpuSet>> {
    let to_set = |cpus: Vec<usize>| {
        let mut set = CpuSet::new();
        cpus.into_iter().try_for_each(|cpu| set.set(cpu)).ok().map(|()| set)
    };
    share(&allowed_cores()?, ranks)?.into_iter().map(to_set).collect()
}

/// The CPUs that we may use, grouped by physical core, a socket at a time.
fn allowed_cores() -> Option<Vec<Vec<usize>>> {
    let allowed = sched_getaffinity(Pid::from_raw(0)).ok()?;
    let mut cores = BTreeMap::<_, Vec<_>>::new();
    for cpu in (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)) {
        let core = first_number(cpu, "thread_siblings_list").unwrap_or(cpu);
        cores.entry((first_number(cpu, "physical_package_id"), core)).or_default().push(cpu);
    }
    Some(cores.into_values().collect())
}

fn first_number(cpu: usize, file: &str) -> Option<usize> {
    let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/{file}");
    std::fs::read_to_string(path).ok()?.split([',', '-', '\n']).next()?.parse().ok()
}

fn share(cores: &[Vec<usize>], ranks: usize) -> Option<Vec<Vec<usize>>> {
    if cores.len() >= ranks {
        return Some(cores.chunks(cores.len() / ranks).take(ranks).map(<[_]>::concat).collect());
    }
    // Ranks must share cores. Use every core's first thread before any core's second.
    let mut threads = Vec::new();
    for (core, cpus) in cores.iter().enumerate() {
        threads.extend(cpus.iter().enumerate().map(|(thread, &cpu)| (thread, core, cpu)));
    }
    let each = Some(threads.len() / ranks).filter(|&each| each > 0)?;
    threads.sort_unstable();
    threads.truncate(each * ranks);
    threads.sort_by_key(|&(_, core, _)| core);
    Some(threads.chunks(each).map(|chunk| chunk.iter().map(|&(.., cpu)| cpu).collect()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_cores_are_shared_before_their_threads() {
        let cores = [vec![0, 4], vec![1, 5], vec![2, 6], vec![3, 7]];
        assert_eq!(share(&cores, 1).unwrap(), [[0, 4, 1, 5, 2, 6, 3, 7]]);
        assert_eq!(share(&cores, 2).unwrap(), [[0, 4, 1, 5], [2, 6, 3, 7]]);
        assert_eq!(share(&cores, 3).unwrap(), [[0, 4], [1, 5], [2, 6]]);
        assert_eq!(share(&cores, 5).unwrap(), [[0], [4], [1], [2], [3]]);
        assert_eq!(share(&cores, 8).unwrap(), [[0], [4], [1], [5], [2], [6], [3], [7]]);
        assert_eq!(share(&cores, 9), None);
    }
}
