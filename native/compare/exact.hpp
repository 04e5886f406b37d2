// Whether |actual - expected| <= atol + rtol |expected|, as exact arithmetic would answer.
#pragma once
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <string_view>
#include <vector>

namespace ulprit::comparison {

// A finite binary fraction of any length. Slow, and so kept for what rounded arithmetic cannot decide.
class Dyadic {
   public:
    Dyadic(double x = 0) : negative_(x < 0) {
        if (x == 0) return;
        int exponent;
        const auto whole = std::uint64_t(std::ldexp(std::frexp(std::abs(x), &exponent), 53));
        const int shift = (exponent - 53) & 31;
        const auto wide = static_cast<unsigned __int128>(whole) << shift;
        low_ = (exponent - 53 - shift) / 32;
        digits_ = {std::uint32_t(wide), std::uint32_t(wide >> 32), std::uint32_t(wide >> 64)};
        trim();
    }

    bool positive() const { return !negative_ && !digits_.empty(); }

    friend Dyadic magnitude(Dyadic x) {
        x.negative_ = false;
        return x;
    }

    friend Dyadic operator+(const Dyadic& x, const Dyadic& y) {
        Dyadic sum;
        sum.low_ = std::min(x.low_, y.low_);
        const int top = std::max(x.top(), y.top());
        int place = top;
        while (place > sum.low_ && x.digit(place) == y.digit(place)) --place;
        const bool x_leads = x.digit(place) >= y.digit(place);
        const Dyadic &large = x_leads ? x : y, &small = x_leads ? y : x;
        const int sign = x.negative_ == y.negative_ ? 1 : -1;
        sum.negative_ = large.negative_;
        sum.digits_.resize(top - sum.low_ + 1);
        std::int64_t carry = 0;
        for (place = sum.low_; place <= top; ++place, carry >>= 32) {
            carry += large.digit(place) + sign * small.digit(place);
            sum.digits_[place - sum.low_] = std::uint32_t(carry);
        }
        sum.trim();
        return sum;
    }

    friend Dyadic operator-(const Dyadic& x, Dyadic y) {
        y.negative_ = !y.negative_;
        return x + y;
    }

    friend Dyadic operator*(const Dyadic& x, const Dyadic& y) {
        Dyadic product;
        product.negative_ = x.negative_ != y.negative_;
        product.low_ = x.low_ + y.low_;
        product.digits_.resize(x.digits_.size() + y.digits_.size());
        for (std::size_t i = 0; i < x.digits_.size(); ++i) {
            std::uint64_t carry = 0;
            for (std::size_t j = 0; j < y.digits_.size(); ++j, carry >>= 32) {
                carry += std::uint64_t(x.digits_[i]) * y.digits_[j] + product.digits_[i + j];
                product.digits_[i + j] = std::uint32_t(carry);
            }
            product.digits_[i + y.digits_.size()] = std::uint32_t(carry);
        }
        product.trim();
        return product;
    }

   private:
    int top() const { return low_ + int(digits_.size()); }
    std::int64_t digit(int place) const { return place >= low_ && place < top() ? digits_[place - low_] : 0; }
    void trim() {
        while (!digits_.empty() && !digits_.back()) digits_.pop_back();
    }

    bool negative_;
    int low_ = 0;  // digit i counts units of 2^(32 (low_ + i))
    std::vector<std::uint32_t> digits_;
};

inline double modulus(double x, double y) {
    if (y == 0) return std::abs(x);
    const double square = x * x + y * y;
    return square > 0x1p-900 && square < 0x1p900 ? std::sqrt(square) : std::hypot(x, y);
}

// Any element's exact value: real + rest + i imaginary, where `rest` is what a 64-bit integer loses as a double.
struct Number {
    double real = 0, rest = 0, imaginary = 0;

    bool finite() const { return std::isfinite(real) && std::isfinite(imaginary); }
    bool nan() const { return std::isnan(real) || std::isnan(imaginary); }
    bool plain() const { return rest == 0 && imaginary == 0; }
    double size() const { return modulus(real, imaginary); }
    bool operator==(const Number& other) const {
        return real == other.real && rest == other.rest && imaginary == other.imaginary;
    }
};

inline double real_difference(const Number& a, const Number& e) { return (a.real - e.real) + (a.rest - e.rest); }
inline double distance(const Number& a, const Number& e) {
    return modulus(real_difference(a, e), a.imaginary - e.imaginary);
}

struct Tolerance {
    double atol, rtol;

    // Both numbers are finite.
    bool admits(const Number& a, const Number& e) const {
        if (a == e || std::isinf(atol)) return true;
        if (std::isinf(rtol)) return !(e == Number{}) || Tolerance{atol, 0}.admits(a, e);
        const double error = distance(a, e), size = e.size(), allowed = atol + rtol * size;
        // Each side is fewer than 8 roundings of 2^-53 from its exact value, unless it left the normal range.
        constexpr double kMargin = 1 + 0x1p-48, kSmall = 0x1p-900, kLarge = 0x1p1000;
        if (error > kSmall && error < kLarge && size < kLarge && (size > kSmall || size == 0)) {
            if (error * kMargin < allowed) return true;
            if (error > allowed * kMargin) return false;
            // Near a tie. If both subtractions are exact, one fused rounding keeps the sign.
            if (a.plain() && e.plain() && subtracts_exactly(a.real, e.real) && subtracts_exactly(error, atol))
                if (error <= atol || error - atol > kSmall) return std::fma(rtol, size, atol - error) >= 0;
        }
        return admits_again(a, e);
    }

   private:
    // Of the two ways back, the one from the larger operand is itself exact (Dekker's Fast2Sum).
    static bool subtracts_exactly(double x, double y) { return x - (x - y) == y && (x - y) + y == x; }

    // Narrow formats and constant arrays ask the same few questions over and over, so answers are remembered.
    __attribute__((noinline, cold)) bool admits_again(const Number& a, const Number& e) const {
        using Question = std::array<double, 8>;
        struct Answer {
            Question question;  // all zeros at first, which is never asked
            bool admitted;
        };
        static thread_local Answer answers[256];
        const Question question = {atol, rtol, a.real, a.rest, a.imaginary, e.real, e.rest, e.imaginary};
        const std::string_view bytes(reinterpret_cast<const char*>(question.data()), sizeof question);
        Answer& answer = answers[std::hash<std::string_view>{}(bytes) % std::size(answers)];
        if (answer.question != question) answer = {question, admits_exactly(a, e)};
        return answer.admitted;
    }

    bool admits_exactly(const Number& a, const Number& e) const {
        const Dyadic t = atol, r = rtol, real = Dyadic(e.real) + e.rest, gap = Dyadic(a.real) + a.rest - real;
        if (a.imaginary == 0 && e.imaginary == 0) return !(magnitude(gap) - t - r * magnitude(real)).positive();
        // sqrt(D) <= t + r sqrt(E), squared twice.
        const Dyadic imaginary = e.imaginary, across = Dyadic(a.imaginary) - imaginary;
        const Dyadic relative = r * r * (real * real + imaginary * imaginary);
        const Dyadic left = gap * gap + across * across - t * t - relative;
        return !left.positive() || !(left * left - Dyadic(4) * t * t * relative).positive();
    }
};

}  // namespace ulprit::comparison
