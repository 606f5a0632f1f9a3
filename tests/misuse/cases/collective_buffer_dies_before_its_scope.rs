fn main() -> weftlink::Result<()> {
    let world = weftlink::init()?;
    let (input, mut output) = ([1u8; 8], [0u8; 8]);
    world.scope(|scope| {
        #[cfg(misuse)]
        let (input, _) = ([1u8; 8], ());
        world.start_in(scope, &weftlink::Collective::alltoall(), (&input, &mut output)).map(drop)
    })
}
