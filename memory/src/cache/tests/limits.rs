//! Settings, and too little locked memory.

use super::*;

#[test]
fn the_setting_turns_it_off_or_bounds_it() {
    let (_alone, pages, allocation) = (alone(), Pages::new(3), Allocation::new(PAGE).unwrap());
    for (text, most) in [(" OFF\r\n", 0), ("0", 0), ("128 KiB", 2), ("On", 3), ("1", 3), ("", 3)] {
        let mut rail = Rail::under(None, text);
        assert_eq!(rail.is_kept(allocation.as_ptr(), PAGE), most > 0, "{text}");
        for count in 1..=3 {
            assert_eq!(rail.is_kept(pages.at(0), count * PAGE), count <= most, "{text}");
        }
    }
    let mut settings = Settings::default();
    settings.set(SETTING, "lots");
    let error = PinningLimits::read(&settings).unwrap_err().to_string();
    assert!(error.starts_with("WEFTLINK_REGISTRATION_CACHE is \"lots\", but must be"), "{error}");
}

#[test]
fn pieces_follow_the_memlock_limit() {
    let piece = |memlock| Rail::under(memlock, "").cache.limits.largest_piece;
    let limits = [Some(0), Some(8 << 20), Some(100 << 20), None];
    assert_eq!(limits.map(piece), [64 << 10, 1 << 20, 8 << 20, usize::MAX]);
}

#[test]
fn the_region_that_has_been_idle_for_longest_is_evicted() {
    let (_alone, mut rail, pages) = (alone(), Rail::under(Some(12 * PAGE), ""), Pages::new(5));
    let held = rail.transfer(pages.at(0), PAGE);
    assert_eq!(rail.pin(pages.at(0), PAGE), Ok(held));
    let [first, second] = [1, 2].map(|index| rail.transfer(pages.at(index), PAGE));
    assert_eq!(rail.transfer(pages.at(1), PAGE), first);
    rail.transfer(pages.at(3), PAGE);
    let is_registered = |region| rail.transport.regions.contains_key(&region);
    assert_eq!([held, first, second].map(is_registered), [true, true, false]);
}

#[test]
fn there_are_only_so_many_regions() {
    let (_alone, mut rail, pages) = (alone(), Rail::new(), Pages::new(MAX_ENTRIES + 9));
    (0..MAX_ENTRIES + 9).for_each(|index| _ = rail.transfer(pages.at(index), 1));
    assert_eq!(rail.regions_after_maintaining(), MAX_ENTRIES);
}

#[test]
fn rails_share_one_budget_and_make_room_for_each_other() {
    let (_alone, pages) = (alone(), Pages::new(2));
    let [mut first, mut second] = [(); 2].map(|()| Rail::under(Some(8 * PAGE), ""));
    assert!(first.is_kept(pages.at(0), 2 * PAGE));
    assert!(!second.is_kept(pages.at(0), PAGE));
    assert_eq!(first.regions_after_maintaining(), 0);
    assert!(second.is_kept(pages.at(0), 2 * PAGE));
    drop(second);
    assert!(first.is_kept(pages.at(0), 2 * PAGE));
}

#[test]
fn a_refusal_evicts_here_and_then_elsewhere() {
    let (_alone, pages, room) = (alone(), Pages::new(9), Arc::new(AtomicUsize::new(4 * PAGE)));
    let [mut first, mut second] = [Rail::new(), Rail::new()];
    (first.transport.room, second.transport.room) = (Some(room.clone()), Some(room));
    assert!(first.is_kept(pages.at(0), 2 * PAGE) && second.is_kept(pages.at(2), 2 * PAGE));
    assert!(second.is_kept(pages.at(4), 2 * PAGE));
    assert_eq!(first.regions_after_maintaining(), 1);
    assert_eq!(second.pin(pages.at(6), 3 * PAGE).unwrap_err().kind(), ErrorKind::Exhausted);
    assert_eq!(first.regions_after_maintaining(), 0);
    assert!(second.is_kept(pages.at(6), 3 * PAGE));
}

#[test]
fn random_transfers_never_get_a_region_that_is_older_than_its_pages() {
    const COUNT: usize = 24;
    let (_alone, pages) = (alone(), Pages::new(COUNT));
    let mut random = fastrand::Rng::with_seed(1);
    let mut rail = Rail::under(Some(4 * 30 * PAGE), "");
    // For each page, how many registrations there had been when it was last replaced.
    let (mut replaced, mut held) = ([0; COUNT], Vec::new());
    for _ in 0..5000 {
        let start = random.usize(..COUNT);
        let range = start..COUNT.min(start + random.usize(1..6));
        match random.u8(..8) {
            0 => {
                pages.map_over(start);
                replaced[start] = rail.transport.registrations;
            }
            1..=3 => {
                let region = rail.pin(pages.at(start), range.len() * PAGE).unwrap();
                assert!(replaced[range].iter().all(|&count| count < region.0));
                held.push(region);
            }
            _ if held.is_empty() => {}
            _ => rail.unpin(held.swap_remove(random.usize(..held.len()))),
        }
        assert!(held.iter().all(|region| rail.transport.regions.contains_key(region)));
        assert!(rail.cache.entries.bytes() <= 30 * PAGE);
    }
    assert!(rail.transport.registrations < 1500, "{}", rail.transport.registrations);
    held.into_iter().for_each(|region| rail.unpin(region));
    (0..COUNT).for_each(|index| pages.map_over(index));
    assert_eq!(rail.regions_after_maintaining(), 0);
}
