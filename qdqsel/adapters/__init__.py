"""How the user's calls reach a static model: buckets, caches and tails, and the result that holds them."""
