def double(n):
    print("got", n)
    return abs(2 * n)
