fn main() -> weftlink::Result<()> {
    let world = weftlink::init()?;
    #[cfg(misuse)]
    let mut kept = Vec::new();
    world.scope(|scope| {
        #[cfg(not(misuse))]
        let mut kept = Vec::new();
        kept.push(scope.send(&[0u8; 8], 0, 0)?);
        Ok(())
    })
}
