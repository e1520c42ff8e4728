scenarios! {
    same: [],
}
