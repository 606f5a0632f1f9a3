//! What is kept, and every way in which it can lose its pages.

use super::*;

#[test]
fn a_repeated_buffer_and_its_parts_register_once() {
    let (_alone, mut rail) = (alone(), Rail::new());
    let (mut heap, mut stack) = (vec![0u8; 100_000], [0u8; 100_000]);
    for buffer in [heap.as_mut_ptr(), stack.as_mut_ptr()] {
        let region = rail.transfer(buffer, 100_000);
        for skip in [0, 1, 50_000, 99_999] {
            assert_eq!(rail.transfer(buffer.wrapping_add(skip), 100_000 - skip), region);
        }
    }
    assert_eq!(rail.transport.registrations, 2);
}

#[test]
fn an_allocation_registers_whole_and_leaves_every_cache_when_it_is_freed() {
    let (_alone, mut rails) = (alone(), [Rail::new(), Rail::new()]);
    let allocation = Allocation::new(8 * PAGE).unwrap();
    for rail in &mut rails {
        (0..8).for_each(|at| _ = rail.transfer(allocation.as_ptr().wrapping_add(at * PAGE), 9));
        assert_eq!((rail.transport.registrations, rail.regions_after_maintaining()), (1, 1));
    }
    drop(allocation);
    assert_eq!(rails.each_mut().map(Rail::regions_after_maintaining), [0, 0]);
}

#[test]
fn a_buffer_that_has_lost_a_page_registers_again() {
    // SAFETY: nothing refers to the pages.
    let changes: [fn(&Pages); 6] = unsafe {
        [
            |pages| pages.map_over(1),
            |pages| pages.discard(1, Advice::LinuxDontNeed),
            |pages| pages.discard(1, Advice::LinuxFree),
            |pages| mm::munmap(pages.at(1), PAGE).map(|()| pages.map_over(1)).unwrap(),
            |pages| {
                let (from, flags) = (Pages::new(1).at(0), MremapFlags::MAYMOVE);
                mm::mremap_fixed(from, PAGE, PAGE, flags, pages.at(1)).unwrap();
            },
            // This one unmaps nothing.
            |pages| {
                let flags = MremapFlags::MAYMOVE | MremapFlags::DONTUNMAP;
                mm::mremap_fixed(pages.at(1), PAGE, PAGE, flags, Pages::new(1).at(0)).unwrap();
            },
        ]
    };
    let _alone = alone();
    for (index, change) in changes.into_iter().enumerate() {
        let (mut rail, pages) = (Rail::new(), Pages::new(3));
        let neighbour = rail.transfer(pages.at(2), PAGE);
        for _ in 0..200 {
            let before = rail.transfer(pages.at(0), PAGE + 1);
            assert_eq!(rail.transfer(pages.at(0), PAGE + 1), before, "change {index}");
            change(&pages);
            assert_ne!(rail.transfer(pages.at(0), PAGE + 1), before, "change {index}");
        }
        assert_eq!(rail.transfer(pages.at(2), PAGE), neighbour, "change {index}");
        assert_eq!(rail.regions_after_maintaining(), 2);
    }
}

/// Runs `child` in a forked copy of this process, which has one thread.
fn in_child(child: impl FnOnce()) {
    // SAFETY: glibc keeps its allocator usable in the child.
    let Some(id) = Pid::from_raw(unsafe { libc::fork() }) else {
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(child));
        // SAFETY: it has no precondition.
        unsafe { libc::_exit(outcome.is_err().into()) }
    };
    assert_eq!(waitpid(Some(id), WaitOptions::empty()).unwrap().unwrap().1.exit_status(), Some(0));
}

#[test]
fn a_heap_that_shrinks_and_grows_registers_again() {
    let _alone = alone();
    in_child(|| {
        let mut rail = Rail::new();
        // SAFETY: this thread's allocator has an arena of its own, and leaves the break alone.
        let move_break = |by: isize| unsafe { libc::sbrk(by * PAGE as isize) };
        let buffer = move_break(3).wrapping_byte_add(PAGE);
        let before = rail.transfer(buffer, PAGE);
        assert_eq!(rail.transfer(buffer, PAGE), before);
        move_break(-3);
        move_break(3);
        assert_ne!(rail.transfer(buffer, PAGE), before);
    });
}

#[test]
fn a_forked_child_and_its_parent_each_notice_only_their_own_changes() {
    let (_alone, mut rail, pages) = (alone(), Rail::new(), Pages::new(1));
    let region = rail.transfer(pages.at(0), PAGE);
    in_child(|| {
        assert_ne!(rail.transfer(pages.at(0), PAGE), region);
        let mut own = Rail::new();
        let before = own.transfer(pages.at(0), PAGE);
        assert_eq!(own.transfer(pages.at(0), PAGE), before);
        pages.map_over(0);
        assert_ne!(own.transfer(pages.at(0), PAGE), before);
    });
    assert_eq!(rail.transfer(pages.at(0), PAGE), region);
    pages.map_over(0);
    assert_ne!(rail.transfer(pages.at(0), PAGE), region);
}

#[test]
fn without_userfaultfd_only_allocations_are_kept() {
    let _alone = alone();
    in_child(|| {
        let allocation = Allocation::new(PAGE).unwrap();
        let no_files = rustix::process::Rlimit { current: Some(0), maximum: Some(0) };
        rustix::process::setrlimit(rustix::process::Resource::Nofile, no_files).unwrap();
        let mut rail = Rail::new();
        assert!(!rail.is_kept(Pages::new(1).at(0), PAGE));
        assert!(rail.is_kept(allocation.as_ptr(), PAGE));
    });
}

#[test]
fn files_and_read_only_memory_are_not_kept() {
    static CONSTANT: [u8; 100] = [1; 100];
    let (_alone, mut rail, pages) = (alone(), Rail::new(), Pages::new(2));
    let file = rustix::fs::memfd_create("test", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
    rustix::fs::ftruncate(&file, PAGE as u64).unwrap();
    for sharing in [MapFlags::SHARED, MapFlags::PRIVATE] {
        // SAFETY: a new mapping, where the kernel chooses.
        let mapped = unsafe { mm::mmap(null_mut(), PAGE, WRITABLE, sharing, &file, 0) }.unwrap();
        assert!(!rail.is_kept(mapped, PAGE));
    }
    pages.protect(1, MprotectFlags::READ);
    assert!(!rail.is_kept(pages.at(0), PAGE + 1));
    assert!(!rail.is_kept(CONSTANT.as_ptr().cast_mut(), 100));
    assert_eq!(rail.regions_after_maintaining(), 0);
}

#[test]
fn watched_memory_still_faults_and_grows() {
    let (_alone, mut rail, pages) = (alone(), Rail::new(), Pages::new(4));
    assert!(rail.is_kept(pages.at(1), PAGE));
    pages.discard(1, Advice::LinuxDontNeed);
    // SAFETY: the pages are mapped, and nothing else refers to them.
    let bytes = unsafe { std::slice::from_raw_parts_mut(pages.at(0).cast::<u8>(), 4 * PAGE) };
    bytes[PAGE] = 1;
    // The kernel's own faults.
    std::io::Read::read_exact(&mut std::fs::File::open("/dev/zero").unwrap(), bytes).unwrap();
    // SAFETY: as above.
    unsafe { mm::mremap(pages.at(0), 4 * PAGE, 400 * PAGE, MremapFlags::MAYMOVE) }.unwrap();
}

#[test]
fn a_change_that_the_monitor_has_yet_to_read_is_not_missed() {
    let (_alone, mut rail, pages) = (alone(), Rail::new(), Pages::new(1));
    let before = rail.transfer(pages.at(0), PAGE);
    let byte = pages.at(0).cast::<u8>();
    // SAFETY: the page is always mapped.
    unsafe { byte.write_volatile(1) };
    let may_change = AtomicBool::new(false);
    std::thread::scope(|threads| {
        let has_started = Arc::new(std::sync::Barrier::new(2));
        let (started, may_change, pages) = (has_started.clone(), &may_change, &pages);
        threads.spawn(move || {
            started.wait();
            while !may_change.load(Relaxed) {
                std::thread::yield_now();
            }
            pages.map_over(0);
        });
        has_started.wait();
        let _monitor_held_up = Process::current().journal.lock();
        may_change.store(true, Relaxed);
        // SAFETY: as above.
        while unsafe { byte.read_volatile() } == 1 {
            std::thread::yield_now();
        }
        // Not `Rail::pin`, which might free memory and so wait for the monitor.
        assert_ne!(rail.cache.pin(&mut rail.transport, byte, PAGE), Ok(before));
    });
}

#[test]
fn threads_free_watched_memory_while_others_look_up() {
    let _alone = alone();
    let churn = || {
        let (mut rail, pages) = (Rail::new(), Pages::new(1));
        let mut last = None;
        for round in 0..300 {
            let mut buffer = vec![1u8; 5000 << (round % 9)];
            rail.pin(buffer.as_mut_ptr(), buffer.len()).map(|region| rail.unpin(region)).unwrap();
            let region = rail.pin(pages.at(0), PAGE).unwrap();
            rail.unpin(region);
            assert_ne!(last.replace(region), Some(region));
            pages.map_over(0);
        }
    };
    std::thread::scope(|threads| (0..4).for_each(|_| drop(threads.spawn(churn))));
}

#[test]
fn a_change_is_not_lost_among_more_than_the_journal_holds() {
    let (_alone, mut rail, pages) = (alone(), Rail::new(), Pages::new(2));
    let before = rail.transfer(pages.at(0), PAGE);
    pages.discard(0, Advice::LinuxDontNeed);
    (0..Journal::CAPACITY).for_each(|_| pages.discard(1, Advice::LinuxDontNeed));
    assert_ne!(rail.transfer(pages.at(0), PAGE), before);
}

#[test]
fn a_region_in_use_outlasts_its_pages_but_is_not_found() {
    let (_alone, mut rail, pages) = (alone(), Rail::new(), Pages::new(2));
    let held = rail.transfer(pages.at(0), 2 * PAGE);
    assert_eq!(rail.pin(pages.at(0), PAGE), Ok(held));
    pages.map_over(1);
    let successor = rail.transfer(pages.at(0), PAGE);
    assert_eq!((successor != held, rail.regions_after_maintaining()), (true, 2));
    rail.unpin(held);
    assert_eq!(Vec::from_iter(rail.transport.regions.keys()), [&successor]);
}
