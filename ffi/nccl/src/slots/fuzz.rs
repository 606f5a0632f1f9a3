//! Notices from the other end, each with the tags of the sends that are tried after it.

use weftlink_transport::fuzz::Input;

use super::*;

const SENDS: usize = 4;

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let notice = |(run, count)| {
        let notice = Notice { run, count, tags: [1; _] };
        [bytemuck::bytes_of(&notice), &[1; SENDS]].concat()
    };
    vec![[(0, 1), (2, 3), (0, 1), (5, MAX_GROUP as u64)].map(notice).concat()]
}

pub(crate) fn notices(bytes: &[u8]) -> bool {
    let (mut input, mut slots) = (Input(bytes), Slots::default());
    let mut unused = HashMap::<c_int, i128>::new();
    while !input.0.is_empty() {
        let notice: Notice = bytemuck::cast(input.array::<{ size_of::<Notice>() }>());
        let Some(tags) = notice.tags() else { return false };
        let run = slots.standing.map(|tag| (tag, notice.run));
        for (tag, receives) in tags.iter().map(|&tag| (tag, 1)).chain(run) {
            *unused.entry(tag).or_default() += i128::from(receives);
        }
        slots.learn(notice.run, tags);
        for tag in input.array::<SENDS>().map(c_int::from) {
            let may_run_ahead = slots.free.is_empty() && slots.standing == Some(tag);
            if slots.take(tag) {
                let unused = unused.entry(tag).or_default();
                *unused -= 1;
                assert!(*unused >= 0 || may_run_ahead, "tag {tag} had no free slot");
            }
        }
    }
    true
}
