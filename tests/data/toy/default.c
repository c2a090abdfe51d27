int helper(void);
int toy(void) { return helper() + VALUE; }
